"""Finds out in the caller that a package is missing, without importing it."""

import importlib.util

from spanmem.device.discovery import cuda_major
from spanmem.errors import SpanmemError


class MissingPackage(SpanmemError, ImportError, ValueError):
    """Also a ValueError, which is what dask-cuda raises."""


def require(module: str, needed_by: str, distribution: str | None = None) -> None:
    """``{cuda}`` in the name of the ``distribution`` stands for the driver's major version."""
    if not importlib.util.find_spec(module):
        cure = "install it"
        if distribution:
            cure = f"run pip install {distribution.format(cuda=cuda_major())}"
        raise MissingPackage(f"{needed_by} needs {module}, which is not installed; {cure}")
