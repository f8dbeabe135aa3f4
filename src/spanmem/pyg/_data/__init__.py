"""Reads a loader's ``data`` into a `GraphData`, whether it is a Data, a HeteroData or two stores.

Start reading at ``graph_data.py``, and then ``reading.py``.
"""
