"""Values in a form that can spill while they wait in a channel."""

import copy
import sys
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.collectives.serialization import ValueFrames, owned_batches, serialize
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.table.table import Table

_SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class _SpillableMessage:
    freight: ValueFrames
    shared: bool = False


def _bytes_in(value: Any) -> int:
    """What cannot spill as it is, as far as a short look shows."""
    if isinstance(value, tuple | list | dict):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    library = type(value).__module__.partition(".")[0]
    if library in ("pandas", "polars"):
        return sys.getsizeof(value) if library == "pandas" else _SMALL_BYTES + 1
    return int(getattr(value, "nbytes", 0)) if library == "pyarrow" or arrays.is_array(value) else 0


def stow(ctx: Context, value: Any) -> Any:
    """Large arrays and the like are copied under the budget. Tables spill by themselves."""
    if _bytes_in(value) > _SMALL_BYTES:
        return _SpillableMessage(serialize(ctx, value, _SMALL_BYTES, snapshot=True))
    return _own(value)


def share(message: Any) -> Any:
    """For one of several receivers."""
    return (
        _SpillableMessage(message.freight, True)
        if isinstance(message, _SpillableMessage)
        else _own(message)
    )


def unstow(ctx: Context, message: Any) -> Any:
    if isinstance(message, _SpillableMessage):
        return message.freight.deserialize(ctx.runtime, copied=message.shared)
    return message


def _own(value: Any) -> Any:
    """So that closing a table or writing to an array, at either end, does not reach the others."""
    if isinstance(value, Table):
        return Table._of(value._runtime, value.schema, value.layout, owned_batches(value))
    if type(value) in (tuple, list):
        return type(value)(map(_own, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map(_own, value))
    if type(value) in (dict, OrderedDict, defaultdict):
        own = value.copy()
        own.update((key, _own(item)) for key, item in value.items())
        return own
    if arrays.is_tensor(value):
        return value.clone()
    if isinstance(value, pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table):
        return _copy_of_arrow(value)
    if _is_pandas_data(value):
        return value.copy()
    return copy.copy(value) if arrays.is_array(value) or isinstance(value, bytearray) else value


def _is_pandas_data(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _copy_of_arrow(value: Any) -> Any:
    """Arrow's data is immutable, but it may be a view of a NumPy array that is filled again."""
    if isinstance(value, pa.Array):
        return pa.concat_arrays([value])
    if isinstance(value, pa.ChunkedArray):
        return pa.chunked_array(list(map(_copy_of_arrow, value.chunks)), value.type)
    if not value.num_columns:
        return value
    return type(value).from_arrays(list(map(_copy_of_arrow, value.columns)), schema=value.schema)
