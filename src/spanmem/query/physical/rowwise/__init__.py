"""The operators that work on each batch by itself. Start with node.py, which runs them in turn."""
