"""Parquet's pages of flat columns, decoded by Numba kernels in two calls for a whole batch.

pyarrow takes three times as long over them, and needs the interpreter's lock many times a batch.
It stays the judge of a file: whatever here is unusual, damaged or too large is left to it.
"""
