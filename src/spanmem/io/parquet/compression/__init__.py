"""The codecs and the checksum of Parquet's pages.

Start with decompression.py. Snappy is decompressed by our own kernels. ZSTD and gzip go to NVIDIA's
library (nvcomp.py) on a GPU, and otherwise to pyarrow's codecs.
"""
