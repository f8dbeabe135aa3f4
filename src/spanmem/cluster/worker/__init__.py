"""What runs inside a Dask worker: its store of results, on the one memory manager."""
