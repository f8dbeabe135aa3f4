"""Checks and converts what callers give: arrays, edge indices, and the types of nodes and edges.

Start reading at ``tensors.py``.
"""
