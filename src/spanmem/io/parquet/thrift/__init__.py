"""Thrift's compact protocol, in which Parquet stores its footers and page headers.

reader.py picks fields out of a message, with the kernel in reader_kernel.py. writer.py writes one.
"""
