"""Thrift's compact protocol, in which Parquet stores its footers and page headers.

reader.py picks fields out of one struct at a time, and bulk_reader.py out of thousands at once.
writer.py writes a message.
"""
