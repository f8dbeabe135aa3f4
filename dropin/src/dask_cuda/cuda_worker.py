from spanmem import CUDAWorker

__all__ = ["CUDAWorker"]
