from spanmem import worker_spec

__all__ = ["worker_spec"]
