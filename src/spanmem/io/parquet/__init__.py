"""The parts of the Parquet reader: page headers, large pages, and bands of columns."""
