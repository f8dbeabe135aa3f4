"""Moves columns between record batches and other libraries, through Arrow's C data interface.

One code path serves NumPy on the host and CuPy on a GPU. Start with importing.py.

- importing.py: accepts pyarrow, pandas, Polars, DuckDB and cuDF tables, and dicts of arrays.
- from_arrow.py, selection.py: convert Arrow's layouts to ours.
- to_arrow.py: converts ours to Arrow's.
- decimals.py: narrows and widens decimals, for both of those.
- c_data.py: the C structs, and the only uses of pyarrow's private methods.
- pandas_index.py, index_column.py: keep a pandas index with its rows.
"""
