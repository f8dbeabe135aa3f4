"""The codecs and the checksum of Parquet's pages.

Snappy is decompressed by our own kernels. nvcomp.py calls NVIDIA's library for the rest.
"""
