"""Graphs in distributed tensors, and the sampling of their neighbourhoods."""
