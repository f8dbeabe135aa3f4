"""The hash of keys. It is a stored format: docs/formats.md defines it, and tests pin it."""

import enum
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.work import Work
from spanmem.table.batch_data import BatchData
from spanmem.table.layout import BYTE_LAYOUTS, ArrowLayout, Ints, PhysicalLayout
from spanmem.table.schemas import find_column
from spanmem.table.types import is_flat

HASH_VERSION = 1
_KERNELS = KernelModule(__file__)


class ValueKind(enum.IntEnum):
    """How a key's value becomes a 64-bit digest. keys.cuh has the same numbers."""

    NULL = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    WIDE = 4
    BYTES = 5
    CODES = 6


def kind_of(type: pa.DataType) -> ValueKind:
    """Of a type with values of one width."""
    if pa.types.is_floating(type):
        return ValueKind.FLOAT
    if pa.types.is_unsigned_integer(type):
        return ValueKind.UNSIGNED
    return ValueKind.WIDE if type.bit_width > 64 else ValueKind.SIGNED


def find_keys(
    schema: pa.Schema, form: PhysicalLayout, on: str | Sequence[str], where: str = "the table"
) -> tuple[int, ...]:
    """The positions of the key columns, checked."""
    if not isinstance(on, Iterable):
        raise TypeError(f"a key is a column's name or a list of them, not {on!r}")
    names = [on] if isinstance(on, str) else list(on)
    if not names:
        raise ValueError("there is no key; name at least one column")
    positions = tuple(find_column(schema, name, where) for name in names)
    for name, position in zip(names, positions, strict=True):
        if not is_flat(form.types[position]):
            raise TypeError(
                f"column {name!r} cannot be a key because its type, {schema[position].type}, is "
                "nested; use columns of flat types"
            )
    return positions


def describe_keys(work: Work, form: PhysicalLayout, batch: BatchData, keys: Sequence[int]) -> Ints:
    """What kernels need to hash keys during ``work``: a row for each, as ``Key`` in keys.cuh."""
    addresses = batch.addresses(work)
    rows = []
    for node in (form.columns[key] for key in keys):
        while node.arrow_layout is ArrowLayout.RUN_ENDS:
            node = node.children[0]
        if node.arrow_layout is ArrowLayout.NULL:
            rows.append([ValueKind.NULL, 0, 0, 0, 0])
            continue
        width, extra = form.widths[node.data], 0
        if node.arrow_layout in BYTE_LAYOUTS:
            kind, extra = ValueKind.BYTES, addresses[node.children[0].data]
        elif node.arrow_layout is ArrowLayout.DICTIONARY:
            values = form.dictionaries[node.dictionary], batch.dictionaries[node.dictionary]
            kind, extra = ValueKind.CODES, _digest_column(work, *values)
        else:
            kind = kind_of(node.type)
        rows.append([kind, width, addresses[node.data], addresses[node.mask], extra])
    return np.array(rows, np.int64)


def _digest_column(work: Work, form: PhysicalLayout, batch: BatchData) -> int:
    """The address of the digests of a one-column batch."""
    key = describe_keys(work, form, batch, [0])[0]
    digests = work.allocate(8 * batch.rows).address
    if work.gpu is None:
        from spanmem.table.kernels.hash import cpu

        cpu.write_digests(key, batch.rows, digests)
    elif batch.rows:
        grid, arguments = (-(-batch.rows // 256), 1), (*key.tolist(), batch.rows, digests)
        _KERNELS.launch(work, "write_digests", *arguments, grid=grid)
    return digests
