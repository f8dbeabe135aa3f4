from spanmem import initialize
from spanmem.preload import dask_setup

__all__ = ["dask_setup", "initialize"]
