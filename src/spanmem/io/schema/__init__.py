"""Gives files whose columns differ one schema, and converts their rows to it without loss.

Start with unification.py. column_sets.py decides whether the files are one table at all,
widening.py chooses each column's type, and casting.py converts the values.
"""
