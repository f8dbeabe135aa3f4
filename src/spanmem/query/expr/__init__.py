"""Expressions: immutable, typed trees that say how to compute a column. They run nothing.

nodes.py defines them, and traversal.py inspects and rewrites them. A call names its function, which
functions/ defines.
"""
