"""dask-cuda's names for spanmem's Dask workers."""

from dask_cuda import initialize, utils
from spanmem import CUDAWorker, LocalCUDACluster

__version__ = "26.10.0"
"""The release whose interface this has, for programs that compare versions."""

__all__ = ["CUDAWorker", "LocalCUDACluster", "initialize", "utils"]
