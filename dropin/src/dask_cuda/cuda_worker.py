"""dask-cuda's path to spanmem's `CUDAWorker`."""

from spanmem import CUDAWorker

__all__ = ["CUDAWorker"]
