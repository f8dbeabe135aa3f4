"""Reads and writes Parquet.

Start with reader/ or writer/. Both stand on metadata/ (footers, statistics and page headers),
thrift/ (the protocol that those are stored in) and pages/ (our own kernels for flat columns).
"""
