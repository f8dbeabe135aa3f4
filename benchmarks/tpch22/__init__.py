"""The 22 queries of TPC-H as SQL, through `spanmem.polars.Engine`. Start with cases.py."""
