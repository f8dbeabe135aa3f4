"""dask-cuda's path to spanmem's `initialize`, and its ``--preload dask_cuda.initialize``."""

from spanmem import initialize
from spanmem.preload import dask_setup

__all__ = ["dask_setup", "initialize"]
