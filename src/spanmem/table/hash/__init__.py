"""The hash of keys. It is a stored format: docs/formats.md defines it, and tests pin it."""

import enum
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from spanmem.memory.work import Work
from spanmem.table.batch import Batch
from spanmem.table.form import BYTE_LAYOUTS, Form, Ints, Layout
from spanmem.table.schemas import find_column
from spanmem.table.types import is_flat

HASH_VERSION = 1
_SOURCE = Path(__file__).with_name("kernels.cu")


class Kind(enum.IntEnum):
    """How a key's value becomes a 64-bit digest. keys.cuh has the same numbers."""

    NULL = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    WIDE = 4
    BYTES = 5
    CODES = 6


def kind_of(type: pa.DataType) -> Kind:
    """Of a type with values of one width."""
    if pa.types.is_floating(type):
        return Kind.FLOAT
    if pa.types.is_unsigned_integer(type):
        return Kind.UNSIGNED
    return Kind.WIDE if type.bit_width > 64 else Kind.SIGNED


def find_keys(
    schema: pa.Schema, form: Form, on: str | Sequence[str], where: str = "the table"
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


def describe_keys(work: Work, form: Form, batch: Batch, keys: Sequence[int]) -> Ints:
    """What kernels need to hash keys during ``work``: a row for each, as ``Key`` in keys.cuh."""
    addresses = batch.addresses(work)
    rows = []
    for node in (form.columns[key] for key in keys):
        while node.layout is Layout.RUN_ENDS:
            node = node.children[0]
        if node.layout is Layout.NULL:
            rows.append([Kind.NULL, 0, 0, 0, 0])
            continue
        width, extra = form.widths[node.data], 0
        if node.layout in BYTE_LAYOUTS:
            kind, extra = Kind.BYTES, addresses[node.children[0].data]
        elif node.layout is Layout.DICTIONARY:
            values = form.dictionaries[node.dictionary], batch.dictionaries[node.dictionary]
            kind, extra = Kind.CODES, _digest_column(work, *values)
        else:
            kind = kind_of(node.type)
        rows.append([kind, width, addresses[node.data], addresses[node.mask], extra])
    return np.array(rows, np.int64)


def _digest_column(work: Work, form: Form, batch: Batch) -> int:
    """The address of the digests of a one-column batch."""
    key = describe_keys(work, form, batch, [0])[0]
    digests = work.allocate(8 * batch.rows).address
    if work.gpu is None:
        from spanmem.table.hash import cpu

        cpu.write_digests(key, batch.rows, digests)
    elif batch.rows:
        grid, arguments = (-(-batch.rows // 256), 1), (*key.tolist(), batch.rows, digests)
        work.gpu.launch(_SOURCE, "write_digests", grid, 256, arguments, work.stream)
    return digests
