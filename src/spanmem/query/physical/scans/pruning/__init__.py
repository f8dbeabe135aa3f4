"""Leaves out the row groups and Hive folders that a scan's filters would drop whole.

Start with pruned_read.py. statistics.py tests the filters against zone maps, and sifting.py
against the columns that they need, before the others are decoded.
"""
