"""Reads Parquet files into tables.

planning.py reads the footers and chooses the row groups. source.py divides those among the ranks
and threads, within what budget.py allows; start there. row_groups.py reads each few, with the
kernels of ../decoder/ for the columns that open_file.py finds them fit for. host_columns.py
supplies the other columns, from pyarrow (arrow_decoder.py) or large_pages.py. column_bands.py
puts columns that were decoded apart side by side.
"""
