"""Reads and writes Parquet.

Start with reader/ or writer/. The reader has decoder/ decode pages with our own kernels. Both stand
on metadata/ (footers, statistics and page headers), thrift/ (the protocol that stores those),
compression/ (the pages' codecs and checksum) and scratch.py (the kernels' memory).
"""
