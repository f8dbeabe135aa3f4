"""Turns values into messages, which can spill while they wait in a channel, and back."""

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

_SMALL_BYTES = 64 << 10  # a value of up to this size is copied, and does not spill


@dataclass(frozen=True)
class _SpillableMessage:
    """A large value, serialized into buffers under the budget."""

    frames: ValueFrames
    shared: bool = False
    """Whether other messages have the same buffers, so that a receiver must get a copy."""


def to_message(ctx: Context, value: Any) -> Any:
    """Return what a channel keeps for a value. The sender may then reuse or close the value.

    Large arrays and the like are copied under the budget. Tables spill by themselves.
    """
    if _unspillable_bytes(value) > _SMALL_BYTES:
        return _SpillableMessage(serialize(ctx, value, _SMALL_BYTES, snapshot=True))
    return _independent_copy(value)


def share_message(message: Any) -> Any:
    """Return a message for one of several receivers. Large buffers and tables are not copied."""
    if isinstance(message, _SpillableMessage):
        return _SpillableMessage(message.frames, shared=True)
    return _independent_copy(message)


def from_message(ctx: Context, message: Any) -> Any:
    """Return the value that a message was made of, bringing it back if it has spilled."""
    if isinstance(message, _SpillableMessage):
        return message.frames.deserialize(ctx.runtime, copied=message.shared)
    return message


def _unspillable_bytes(value: Any) -> int:
    """Estimate the bytes of a value that cannot spill as they are, as far as a short look shows."""
    if isinstance(value, tuple | list | dict):
        return sum(map(_unspillable_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return sys.getsizeof(value)
    if library == "polars":
        return _SMALL_BYTES + 1  # always serialized, whatever its size
    if library == "pyarrow" or arrays.is_array(value):
        return int(getattr(value, "nbytes", 0))
    return 0


def _independent_copy(value: Any) -> Any:
    """Copy a value so far that closing a table or writing to an array reaches no other holder."""
    if isinstance(value, Table):
        batches = owned_batches(value)
        return Table.from_record_batches(value.runtime, value.schema, batches, layout=value.layout)
    if type(value) in (tuple, list):
        return type(value)(map(_independent_copy, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map(_independent_copy, value))
    if type(value) in (dict, OrderedDict, defaultdict):
        copied = value.copy()
        copied.update((key, _independent_copy(item)) for key, item in value.items())
        return copied
    if arrays.is_tensor(value):
        return value.clone()
    if isinstance(value, pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table):
        return _copy_of_arrow(value)
    if _is_pandas_data(value):
        return value.copy()
    return copy.copy(value) if arrays.is_array(value) or isinstance(value, bytearray) else value


def _is_pandas_data(value: Any) -> bool:
    classes = arrays.loaded_class("pandas", "DataFrame"), arrays.loaded_class("pandas", "Series")
    return isinstance(value, classes)


def _copy_of_arrow(value: Any) -> Any:
    """Copy Arrow's data. It is immutable, but may be a view of a NumPy array that is reused."""
    if isinstance(value, pa.Array):
        return pa.concat_arrays([value])
    if isinstance(value, pa.ChunkedArray):
        return pa.chunked_array(list(map(_copy_of_arrow, value.chunks)), value.type)
    if not value.num_columns:
        return value
    return type(value).from_arrays(list(map(_copy_of_arrow, value.columns)), schema=value.schema)
