"""WholeGraph's names for spanmem's tensors, embeddings and graphs. They are under `torch`."""

__version__ = "26.10.0"
"""The release whose interface this has, for programs that compare versions."""
