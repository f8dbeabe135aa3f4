"""Runs Polars' lazy queries on spanmem."""
