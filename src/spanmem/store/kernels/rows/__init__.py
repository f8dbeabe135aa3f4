"""Gathers, scatters and casts rows by their ids. Start with `StridedRows` and `move`.

An ``ids`` argument is the address of a 64-bit id for each item. It may be 0, and then each item's
id is its own position. An id that names no row, such as -1, is *absent*.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.scalars import DeviceScalars
from spanmem.store.kernels.dtypes import INT64, TRAINABLE_DTYPES, TYPE_CODES, DType, RowType
from spanmem.store.kernels.scratch import ScratchSpace

KERNELS = KernelModule(__file__)
THREADS = 256
TILE = 1024
"""The units that one block moves. A unit is one load or store, of up to 16 bytes."""

_BUCKET_BITS = 14
_MAX_SPARSE_ROW_BYTES = 8 << 10
# Enough to fill the bus. More would only crowd the host's address translation.
_BLOCKS_ACROSS_THE_BUS = 24


class StridedRows(NamedTuple):
    """Where some rows lie in memory. rows.cuh has a struct of the same name.

    Row ``id`` exists if it is one of the ``length`` ids from ``first`` on. It lies at
    ``origin + id * stride``, plus the origin of its chunk if there are chunks.
    """

    origin: int
    stride: int
    first: int
    length: int
    chunks: int = 0
    """The address of a table of `RowChunk`, in order of their ids, or 0."""
    chunk_count: int = 0

    @classmethod
    def packed(cls, address: int, *, width: int, count: int) -> "StridedRows":
        """Return ``count`` rows of ``width`` bytes that lie side by side, numbered from 0."""
        return cls(origin=address, stride=width, first=0, length=count)

    def shifted(self, nbytes: int) -> "StridedRows":
        """Return the same rows, each starting ``nbytes`` later."""
        return self._replace(origin=self.origin + nbytes) if nbytes else self


NO_ROWS = StridedRows(origin=0, stride=0, first=0, length=0)


class RowChunk(NamedTuple):
    """A run of rows in one allocation. Of chunks with equal first ids, the last counts."""

    first: int
    origin: int

    @classmethod
    def at(cls, address: int, *, first: int, stride: int) -> "RowChunk":
        """Return the chunk whose row ``first`` lies at ``address``."""
        return cls(first=first, origin=address - first * stride)


def scratch_rows(scratch: ScratchSpace, count: int, width: int) -> StridedRows:
    """Return packed, uninitialised rows in scratch memory."""
    return StridedRows(origin=scratch.take(count * width), stride=width, first=0, length=count)


def access_width(*sizes: int) -> int:
    """Return the widest load, up to 16 bytes, that all these addresses and lengths allow."""
    bits = 16
    for size in sizes:
        bits |= size
    return bits & -bits


def move(
    scratch: ScratchSpace,
    count: int,
    source: StridedRows,
    target: StridedRows,
    width: int,
    *,
    source_ids: int = 0,
    target_ids: int = 0,
    fill: bool = False,
    sparse: bool = False,
    bucketed: bool = False,
) -> None:
    """Copy ``width`` bytes for each item, from its source row to its target row.

    Targets must be distinct. An item whose source is absent gets zeros if ``fill``, and is
    otherwise skipped. The other two flags are hints for a GPU: ``sparse`` says that most items are
    skipped, and ``bucketed`` that the ids of rows across the bus come from `bucket_ids`.
    """
    if not (count and width):
        return
    operands = source, source_ids, target, target_ids
    if scratch.gpu is None:
        cores = scratch.runtime.cores
        share = -(-count // cores.count)
        tasks = [
            partial(KERNELS.cpu.move, start, min(start + share, count), *operands, width, int(fill))
            for start in range(0, count, share)
        ]
        cores.run(tasks, count * width)
        return

    unit = access_width(source.origin, source.stride, target.origin, target.stride, width)
    units = width // unit
    if (sparse or bucketed) and width <= _MAX_SPARSE_ROW_BYTES:
        blocks = min(-(-count // THREADS), _BLOCKS_ACROSS_THE_BUS if bucketed else 1 << 30)
        name = f"move_sparse_{unit}"
        KERNELS.run(scratch, name, count, *operands, units, fill, bucketed, grid=(blocks, 1))
        return
    grid = _grid(count * units)
    is_target_packed = not (target_ids or target.chunks or target.first) and target.stride == width
    if fill and source_ids and is_target_packed:
        name = f"gather_{unit}"
        KERNELS.run(scratch, name, count, source_ids, 8, target.origin, source, units, grid=grid)
    else:
        KERNELS.run(scratch, f"move_{unit}", count, *operands, units, fill, grid=grid)


def copy(scratch: ScratchSpace, target: int, source: int, nbytes: int) -> None:
    """Copy bytes by a kernel, which unlike CUDA's own copies can cross slabs of pinned memory."""
    if scratch.gpu is None:
        arrays.view(target, nbytes)[:] = arrays.view(source, nbytes)
        return
    unit = access_width(target, source, nbytes)
    count = nbytes // unit
    source_units = StridedRows.packed(source, width=unit, count=count)
    target_units = StridedRows.packed(target, width=unit, count=count)
    move(scratch, count, source_units, target_units, unit)


def download(scratch: ScratchSpace, address: int, nbytes: int) -> int:
    """Return an address at which the host can read some bytes. This waits for what is queued."""
    if scratch.gpu is None:
        return address
    pinned = scratch.take_pinned(nbytes)
    copy(scratch, pinned, address, nbytes)
    scratch.wait()
    return pinned


def download_array(scratch: ScratchSpace, address: int, count: int, dtype: type) -> Array:
    """Return what `download` gives as a NumPy array, which is valid as long as ``scratch``."""
    nbytes = count * np.dtype(dtype).itemsize
    return arrays.view(download(scratch, address, nbytes), nbytes).view(dtype)


def upload(scratch: ScratchSpace, data: Array) -> int:
    """Return an address at which kernels can read a host array. This never waits."""
    if scratch.gpu is None:
        return scratch.adopt(data)
    pinned = scratch.take_pinned(data.nbytes)
    target = scratch.take(data.nbytes)
    arrays.view(pinned, data.nbytes)[:] = data.reshape(-1).view(np.uint8)
    copy(scratch, target, pinned, data.nbytes)
    return target


def cast(
    scratch: ScratchSpace,
    count: int,
    source: StridedRows,
    source_type: RowType,
    out: int,
    out_type: RowType,
    *,
    source_ids: int = 0,
) -> None:
    """Convert rows into packed rows at ``out``. An absent source gives zeros.

    On a CPU the source must be packed, and have no ids.
    """
    if scratch.gpu is None:
        values = scratch.view(source.origin, count * source_type.nbytes).view(source_type.dtype)
        results = scratch.view(out, count * out_type.nbytes).view(out_type.dtype)
        with np.errstate(all="ignore"):
            results[:] = values.astype(out_type.dtype)
        return

    units = source_type.scalars
    if not units:
        return
    variant = {"i": "signed", "u": "unsigned"}.get(source_type.dtype.kind, "double")
    if (
        source_type.dtype in TRAINABLE_DTYPES
        and out_type.dtype in TRAINABLE_DTYPES
        and units % 4 == 0
        and access_width(source.origin, source.stride) >= 4 * source_type.dtype.itemsize
        and access_width(out) >= 4 * out_type.dtype.itemsize
    ):
        variant = "float4"
        units //= 4
    target = StridedRows.packed(out, width=out_type.nbytes, count=count)
    target_ids, fill = 0, True
    KERNELS.run(
        scratch,
        f"cast_{variant}",
        count,
        source,
        source_ids,
        target,
        target_ids,
        units,
        fill,
        source_type.type_code,
        out_type.type_code,
        grid=_grid(count * units),
    )


def _grid(units: int) -> tuple[int, int]:
    return -(-units // TILE), 1


def widen_ids(
    scratch: ScratchSpace,
    count: int,
    ids: int,
    dtype: DType,
    within: range | None = None,
    shift: int = 0,
) -> int:
    """Return ids of any integer dtype as 64-bit ones.

    Those that are not ``within`` a range become -1, and ``shift`` is added to the rest.
    """
    if within is None and ids and dtype.itemsize == 8:
        return ids
    out = scratch.take(8 * count)
    first = 0 if within is None else within.start
    length = -1 if within is None else len(within)
    if scratch.gpu:
        KERNELS.run(scratch, "widen_ids", count, ids, TYPE_CODES[dtype], first, length, shift, out)
        return out
    wide = scratch.view(out, count, np.int64)
    wide[:] = scratch.view(ids, count * dtype.itemsize).view(dtype) if ids else np.arange(count)
    outside = within is not None and (wide - first).view(np.uint64) >= length
    wide += shift
    np.copyto(wide, -1, where=outside)
    return out


def find_past_end(
    scratch: ScratchSpace, count: int, ids: int, dtype: DType, length: int
) -> int | None:
    """Return an id that is ``length`` or more, if there is one. This needs a GPU, and waits."""
    result = DeviceScalars(scratch, 2)
    KERNELS.run(scratch, "find_past_end", count, ids, TYPE_CODES[dtype], length, result.address)
    found, bad_id = result.read()
    return bad_id % (1 << 64) if found else None


def consecutive_ids(scratch: ScratchSpace, first: int, count: int) -> int:
    """Return the address of the ids ``first``, ``first + 1`` and so on."""
    return widen_ids(scratch, count, 0, INT64, shift=first)


def bucket_ids(
    scratch: ScratchSpace, count: int, rows: StridedRows, ids: int, other_ids: int
) -> tuple[int, int]:
    """Return ``ids`` sorted by their top bits, absent ones last, and ``other_ids`` in that order.

    A GPU reads host memory several times faster in that order. There is no CPU kernel.
    """
    sizes_bytes = 4 << _BUCKET_BITS
    sizes = scratch.take_zeros(sizes_bytes, uncleared=20 * count)
    sorted_ids = sizes + sizes_bytes
    sorted_other_ids = sorted_ids + 8 * count
    positions = sorted_other_ids + 8 * count
    shift = max(rows.length.bit_length() - _BUCKET_BITS, 0)
    buckets = rows, shift, sizes, positions
    KERNELS.run(scratch, "count_buckets", count, ids, *buckets)
    KERNELS.run(scratch, "scan_buckets", 1, sizes, threads=1024)
    KERNELS.run(scratch, "order_ids", count, ids, other_ids, *buckets, sorted_ids, sorted_other_ids)
    return sorted_ids, sorted_other_ids
