"""Reads Parquet files into tables.

planning.py reads the footers and chooses the row groups. source.py divides those among the ranks
and threads; start there. row_groups.py reads each few with one of three decoders: the kernels of
pages/, pyarrow (arrow_decoder.py), or large_pages.py. column_bands.py assembles wide tables.
"""
