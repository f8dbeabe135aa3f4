"""Dask dataframes: `shuffle` and `merge`, and passing them to and from a session's ranks."""

try:
    import pandas as _pandas  # noqa: F401
except ImportError as error:
    raise ImportError("spanmem.dask needs pandas; run pip install 'dask[dataframe]'") from error

from spanmem.dask._operations import merge, shuffle
from spanmem.dask._transfer.datasets import from_dataset, to_dataset

__all__ = ["from_dataset", "merge", "shuffle", "to_dataset"]
