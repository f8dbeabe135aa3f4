"""dask-cuda's path to spanmem's `worker_spec`."""

from spanmem import worker_spec

__all__ = ["worker_spec"]
