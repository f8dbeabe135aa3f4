"""Predicate pushdown: the ``filter=`` of a Parquet read.

Start with predicate.py, which checks a filter and applies it to rows. pruning.py tests it against
statistics, which zone_map.py holds. literals.py makes its comparisons exact, and expressions.py
takes it apart.
"""
