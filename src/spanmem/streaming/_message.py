"""Values in a form that can spill while they wait in a channel."""

import sys
from dataclasses import dataclass
from typing import Any

from spanmem.collectives.freight import Freight, pack
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.table.table import Table

_SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class _Stowed:
    freight: Freight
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
        return _Stowed(pack(ctx, value, _SMALL_BYTES, snapshot=True))
    return _own_tables(value)


def share(message: Any) -> Any:
    """For one of several receivers."""
    return _Stowed(message.freight, True) if isinstance(message, _Stowed) else _own_tables(message)


def unstow(ctx: Context, message: Any) -> Any:
    if isinstance(message, _Stowed):
        return message.freight.open(ctx._manager, copied=message.shared)
    return message


def _own_tables(value: Any) -> Any:
    """So that closing a table, at either end, leaves the others' open."""
    if isinstance(value, Table):
        return Table._of(value._memory, value.schema, value._form, value._batches)
    return tuple(map(_own_tables, value)) if type(value) is tuple else value
