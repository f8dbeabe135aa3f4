"""Dask dataframes: `shuffle` and `merge`, and passing them to and from a session's ranks."""

# Start reading at _operations.py, which checks the arguments of `shuffle` and `merge`. Below it:
#   _expressions/  the two operations as expressions of Dask's optimiser
#   _shuffle/      a shuffle's task graph, and what its tasks do
#   _merge/        the join of two partitions, in pandas
#   _keys/         pandas keys as Arrow arrays that hash alike where they are equal
# _transfer/ has `to_dataset` and `from_dataset`.

try:
    import pandas as _pandas  # noqa: F401
except ImportError as error:
    raise ImportError("spanmem.dask needs pandas; run pip install 'dask[dataframe]'") from error

from spanmem.dask._operations import merge, shuffle
from spanmem.dask._transfer.datasets import from_dataset, to_dataset

__all__ = ["from_dataset", "merge", "shuffle", "to_dataset"]
