"""Finds out in the caller that a package is missing, without importing it."""

import importlib.util

from spanmem.device.discovery import cuda_major
from spanmem.errors import SpanmemError


class MissingPackage(SpanmemError, ImportError, ValueError):
    """An option needs a package that is not installed. dask-cuda raises ValueError for that."""


def require(module: str, needed_by: str, distribution: str | None = None) -> None:
    """Raise `MissingPackage` unless ``module`` is installed.

    ``distribution`` is its name for pip, in which ``{cuda}`` stands for CUDA's major version.
    """
    if not importlib.util.find_spec(module):
        remedy = "install it"
        if distribution:
            remedy = f"run pip install {distribution.format(cuda=cuda_major())}"
        raise MissingPackage(f"{needed_by} needs {module}, which is not installed; {remedy}")
