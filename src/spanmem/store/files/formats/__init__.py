"""Converts between stores and other programs' formats.

npy.py, parts.py, parquet.py and datasets.py each have one format. The first two are flat files,
which flat.py reads and commit.py puts in place. The other two are columns, which features.py
turns into rows through column_arrays.py, and arrow.py makes from rows. casting.py converts the
dtypes for all of them.
"""
