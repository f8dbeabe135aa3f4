"""Reads and writes WholeGraph's files: lists of binary or Parquet files, whose rows join in order.

``listing.py`` finds what the files hold, and ``rows.py`` moves their rows.
"""
