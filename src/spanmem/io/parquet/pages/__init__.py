"""Parquet's pages of flat columns, decoded and encoded by Numba kernels.

pyarrow takes two to three times as long over them. It still reads footers and writes schemas, and
whatever is unusual, damaged or too large is left to it.
"""
