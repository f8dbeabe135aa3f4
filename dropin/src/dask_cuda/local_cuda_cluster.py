from spanmem import LocalCUDACluster

__all__ = ["LocalCUDACluster"]
