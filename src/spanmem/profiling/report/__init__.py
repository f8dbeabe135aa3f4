"""A trace as one page that needs no script, network or other file."""
