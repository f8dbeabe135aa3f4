"""Converts a store's rows to Arrow's columns."""

import math

import numpy as np
import pyarrow as pa

from spanmem.store.files.types import HostRows
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32


def to_record_batch(first_id: int, rows: HostRows, scalar_columns: bool = False) -> pa.RecordBatch:
    """Return rows as the columns "id" and "values", or else as "f0", "f1" and so on."""
    if 0 in rows.shape[1:]:
        raise ValueError(f"rows of shape {rows.shape[1:]} have no values; use save or to_npy")
    if rows.dtype.kind == "c":
        raise TypeError(f"Arrow and Parquet have no {rows.dtype.name}; use save or to_npy")
    if rows.dtype == BFLOAT16:
        rows = rows.astype(FLOAT32)
    if scalar_columns:
        columns = np.ascontiguousarray(rows.reshape(len(rows), math.prod(rows.shape[1:])).T)
        return pa.record_batch({f"f{index}": column for index, column in enumerate(columns)})
    values = pa.array(rows.reshape(-1))
    for length in reversed(rows.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return pa.record_batch({"id": np.arange(first_id, first_id + len(rows)), "values": values})
