"""dask-cuda's path to spanmem's `LocalCUDACluster`."""

from spanmem import LocalCUDACluster

__all__ = ["LocalCUDACluster"]
