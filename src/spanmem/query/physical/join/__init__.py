"""Joins.

Start with distributed.py, the plan node that chooses what to move between ranks. hash_join.py joins
the rows on one rank, spec.py names the result's columns, and runtime_filter.py thins a shuffle.
"""
