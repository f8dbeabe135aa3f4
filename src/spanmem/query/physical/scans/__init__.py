"""The operators that supply a plan's rows, from files or from memory.

pruning/ spares a scan of files the row groups that it does not need. kept.py compresses the tables
that an engine keeps.
"""
