"""Joins.

Start with distributed.py, the plan node that chooses what to move between ranks. build_side.py
measures the sides, hash_join.py joins a build side that fits, and partitioned.py splits one that
does not. key_pushdown.py finds the scans that the keys can filter, and runtime_filter.py thins a
shuffle.
"""
