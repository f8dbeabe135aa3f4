"""Moves rows by their ids. Ids are the address of 64-bit words, or 0 for each item's own number."""

from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.scalars import DeviceScalars
from spanmem.store.kernels.dtypes import INT64, TRAINABLE_DTYPES, TYPE_CODES, DType, RowType
from spanmem.store.kernels.scratch import ScratchSpace

THREADS, TILE = 256, 1024
_BUCKET_BITS = 14
_WIDEST_SIFTED = 8 << 10
# Enough to fill the bus. More would only crowd the host's address translation.
_FAR_BLOCKS = 24
KERNELS = KernelModule(__file__)


class StridedRows(NamedTuple):
    """Row ``id`` exists if it is one of the ``length`` from ``first``, and lies at
    ``origin + id * stride``. With ``chunks``, a table of (first id, origin), its chunk's is added.
    """

    origin: int
    stride: int
    first: int
    length: int
    chunks: int = 0
    chunk_count: int = 0

    @classmethod
    def at(cls, address: int, stride: int, length: int, first: int = 0) -> "StridedRows":
        return cls(address - first * stride, stride, first, length)

    @classmethod
    def packed(cls, address: int, *, width: int, count: int) -> "StridedRows":
        """Return ``count`` rows of ``width`` bytes that lie side by side, numbered from 0."""
        return cls(origin=address, stride=width, first=0, length=count)

    def shifted(self, nbytes: int) -> "StridedRows":
        """The same rows from a later column on."""
        return self._replace(origin=self.origin + nbytes) if nbytes else self


NO_ROWS = StridedRows(origin=0, stride=0, first=0, length=0)


def chunk_table(pieces: list[tuple[int, int]], stride: int) -> list[tuple[int, int]]:
    """For `StridedRows`, from each chunk's first id and address. Of equal first ids, the last counts."""
    return [(first, address - first * stride) for first, address in pieces]


def scratch_rows(step: ScratchSpace, count: int, width: int) -> StridedRows:
    return StridedRows(step.take(count * width), width, 0, count)


def access_width(*sizes: int) -> int:
    """The widest access that all of these addresses and lengths allow."""
    bits = 16
    for size in sizes:
        bits |= size
    return bits & -bits


@cache
def _cpu() -> Any:
    return import_module(f"{__name__}.cpu")


def move(
    step: ScratchSpace,
    count: int,
    source: tuple[StridedRows, int],
    target: tuple[StridedRows, int],
    width: int,
    *,
    fill: bool = False,
    sparse: bool = False,
    far: bool = False,
) -> None:
    """``width`` bytes for each item, between rows with their ids. Targets must be distinct.

    An item whose source is absent gets zeros if ``fill``, and is else passed over. The hints
    say that most items are passed over, or that ids are `bucket_ids` for rows across the bus.
    """
    if not (count and width):
        return
    if step.gpu is None:
        cores, arguments = step.runtime.cores, (*source, *target, width, int(fill))
        share = -(-count // cores.count)
        spans = ((at, min(at + share, count)) for at in range(0, count, share))
        cores.run([partial(_cpu().move, *span, *arguments) for span in spans], count * width)
        return
    (rows, ids), (out, picks) = source, target
    unit = access_width(*rows[:2], *out[:2], width)
    grid = -(-count * (width // unit) // TILE), 1
    if (sparse or far) and width <= _WIDEST_SIFTED:
        grid = min(-(-count // THREADS), _FAR_BLOCKS if far else 1 << 30), 1
        words = *source, *target, width // unit, fill, far
        KERNELS.run(step, f"sift_{unit}", count, *words, grid=grid)
    elif fill and ids and not (picks or out.chunks or out.first) and out.stride == width:
        KERNELS.run(
            step, f"gather_{unit}", count, ids, 8, out.origin, rows, width // unit, grid=grid
        )
    else:
        KERNELS.run(step, f"move_{unit}", count, *source, *target, width // unit, fill, grid=grid)


def copy(step: ScratchSpace, target: int, source: int, nbytes: int) -> None:
    """By a kernel, which unlike CUDA's own copies can cross slabs of pinned memory."""
    if step.gpu is None:
        arrays.view(target, nbytes)[:] = arrays.view(source, nbytes)
        return
    unit = access_width(target, source, nbytes)
    count = nbytes // unit
    move(
        step,
        count,
        (StridedRows(source, unit, 0, count), 0),
        (StridedRows(target, unit, 0, count), 0),
        unit,
    )


def download(step: ScratchSpace, address: int, nbytes: int) -> int:
    """An address at which the host can read the bytes. Waits for what is queued."""
    if step.gpu is None:
        return address
    copy(step, pinned := step.take_pinned(nbytes), address, nbytes)
    step.wait()
    return pinned


def upload(step: ScratchSpace, data: Array) -> int:
    """An address at which kernels can read some bytes of the host's. Never waits."""
    if step.gpu is None:
        return step.adopt(data)
    pinned, target = step.take_pinned(data.nbytes), step.take(data.nbytes)
    arrays.view(pinned, data.nbytes)[:] = data.reshape(-1).view(np.uint8)
    copy(step, target, pinned, data.nbytes)
    return target


def cast(
    step: ScratchSpace,
    count: int,
    source: tuple[StridedRows, int],
    out: int,
    was: RowType,
    to: RowType,
) -> None:
    """Like `move` with ``fill``, into packed rows. A CPU needs packed rows with no ids."""
    if step.gpu is None:
        values = step.view(source[0].origin, count * was.nbytes).view(was.dtype)
        with np.errstate(all="ignore"):
            step.view(out, count * to.nbytes).view(to.dtype)[:] = values.astype(to.dtype)
        return
    units, name = was.numbers, {"i": "signed", "u": "unsigned"}.get(was.dtype.kind, "floats")
    if was.dtype in TRAINABLE_DTYPES and to.dtype in TRAINABLE_DTYPES and units % 4 == 0:
        whole = access_width(*source[0][:2]) >= 4 * was.dtype.itemsize
        if whole and access_width(out) >= 4 * to.dtype.itemsize:
            units, name = units // 4, "reals"
    arguments = *source, StridedRows(out, to.nbytes, 0, count), 0, units, 1, was.kind, to.kind
    KERNELS.run(step, f"cast_{name}", count * bool(units), *arguments, grid=_grid(count * units))


def _grid(units: int) -> tuple[int, int]:
    return -(-units // TILE), 1


def widen(
    step: ScratchSpace,
    count: int,
    ids: int,
    dtype: DType,
    within: range | None = None,
    shift: int = 0,
) -> int:
    """Ids as 64-bit ones. Those not ``within`` become -1, and the rest move by ``shift``."""
    if within is None and ids and dtype.itemsize == 8:
        return ids
    out = step.take(8 * count)
    first, length = (0, -1) if within is None else (within.start, len(within))
    if step.gpu:
        KERNELS.run(step, "widen_ids", count, ids, TYPE_CODES[dtype], first, length, shift, out)
        return out
    wide = step.view(out, count, np.int64)
    wide[:] = step.view(ids, count * dtype.itemsize).view(dtype) if ids else np.arange(count)
    outside = within is not None and (wide - first).view(np.uint64) >= length
    wide += shift
    np.copyto(wide, -1, where=outside)
    return out


def find_beyond(step: ScratchSpace, count: int, ids: int, dtype: DType, length: int) -> int | None:
    """One of the ids on a GPU that are past the end. Waits for the answer."""
    answer = DeviceScalars(step, 2)
    KERNELS.run(step, "find_beyond", count, ids, TYPE_CODES[dtype], length, answer.address)
    found, number = answer.read()
    return number % (1 << 64) if found else None


def consecutive_ids(step: ScratchSpace, first: int, count: int) -> int:
    """The ids from ``first`` on."""
    return widen(step, count, 0, INT64, shift=first)


def bucket_ids(
    step: ScratchSpace, count: int, rows: StridedRows, ids: int, picks: int
) -> tuple[int, int]:
    """Ids that are roughly in order, absent ones last, with the picks that went with them."""
    sizes = step.take_zeros(4 << _BUCKET_BITS, 20 * count)
    new_ids = sizes + (4 << _BUCKET_BITS)
    new_picks, numbers = new_ids + 8 * count, new_ids + 16 * count
    place = rows, max(rows.length.bit_length() - _BUCKET_BITS, 0), sizes, numbers
    KERNELS.run(step, "count_buckets", count, ids, *place)
    KERNELS.run(step, "scan_buckets", 1, sizes, threads=1024)
    KERNELS.run(step, "order_ids", count, ids, picks, *place, new_ids, new_picks)
    return new_ids, new_picks
