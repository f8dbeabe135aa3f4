"""Moves rows between Dask dataframes and the datasets of a session's ranks.

Start reading at ``datasets.py``, which runs in the client. ``staging.py`` runs on the ranks,
``colocation.py`` places tasks in their processes, and ``arrow.py`` converts the partitions.
"""
