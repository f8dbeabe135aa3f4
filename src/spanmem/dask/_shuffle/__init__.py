"""A shuffle as ordinary Dask tasks, with no ranks and no scheduler plugin.

Start reading at ``task_graph.py``. Its tasks call ``pieces.py`` to split and concatenate frames,
and that calls the partition kernel through ``partitioning.py``.
"""
