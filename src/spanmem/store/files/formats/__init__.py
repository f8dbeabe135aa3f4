"""Converts between stores and other programs' formats.

npy.py, parts.py, parquet.py and datasets.py each have one format. The first two are flat files,
which flat.py reads and commit.py puts in place. The other two are Arrow columns, which arrow.py
turns into rows. casting.py converts the dtypes for all of them.
"""
