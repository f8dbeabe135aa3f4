"""Joins bands of columns, which are decoded one after another, into batches of whole rows.

Decoding all columns together needs a page of each in memory, and costs some Python for each column
in each batch. With thousands of columns, or very large pages, neither is affordable. So a band of
a few columns is decoded to its end, and cut into spillable *tiles* of a batch's rows. A batch is
then one tile of each band, side by side.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from spanmem.table.ops.concat import concatenate
from spanmem.table.ops.split import split_batch
from spanmem.table.record_batch import RecordBatch

_MIN_TILE_BYTES = 64 << 10
_MIN_FAN_IN = 8


@dataclass(frozen=True)
class ColumnBand:
    """Some neighbouring columns. ``read`` gives all of their rows, of about ``row_bytes`` each."""

    read: Callable[[], Generator[RecordBatch, None, None]]
    row_bytes: float


def join_bands(bands: Sequence[ColumnBand], batch_bytes: int) -> Generator[RecordBatch, None, None]:
    """Yield the bands' rows side by side, in frames of at most ``batch_bytes`` or of one row.

    Every band is read to its end before the first frame is given.
    """
    bands = _few_enough(bands, batch_bytes)
    step = max(int(batch_bytes / max(sum(band.row_bytes for band in bands), 1)), 1)
    tiles = []
    for band in bands:
        with closing(band.read()) as frames:
            tiles.append(_cut(frames, step))
    while tiles[0]:
        yield from _side_by_side([own.popleft() for own in tiles], batch_bytes)


def _few_enough(bands: Sequence[ColumnBand], batch_bytes: int) -> Sequence[ColumnBand]:
    """Join many bands in stages, as a merge sort does its runs, so that tiles stay large."""
    fan_in = max(batch_bytes // _MIN_TILE_BYTES, _MIN_FAN_IN)
    if len(bands) <= fan_in:
        return bands
    count = min(-(-len(bands) // fan_in), fan_in)
    edges = [len(bands) * i // count for i in range(count + 1)]
    groups = [bands[start:end] for start, end in pairwise(edges)]
    return [
        ColumnBand(partial(join_bands, group, batch_bytes), sum(band.row_bytes for band in group))
        for group in groups
    ]


def _cut(frames: Iterable[RecordBatch], step: int) -> deque[list[RecordBatch]]:
    """Return the frames that hold each ``step`` rows."""
    tiles, position = deque[list[RecordBatch]](), 0
    for frame in frames:
        inner = range(step - position % step, frame.rows, step)
        parts = [frame]
        if inner:
            batches = split_batch(frame.runtime, frame.layout, frame.batch, [0, *inner, frame.rows])
            parts = [RecordBatch(frame.runtime, frame.layout, batch) for batch in batches]
        for part in parts:
            if position % step == 0:
                tiles.append([])
            tiles[-1].append(part)
            position += part.rows
    return tiles


def _side_by_side(tiles: list[list[RecordBatch]], batch_bytes: int) -> Iterator[RecordBatch]:
    """Join one tile of each band. Rows that prove larger than was thought are cut again."""
    runtime = tiles[0][0].runtime
    rows = sum(frame.rows for frame in tiles[0])
    nbytes = sum(frame.stored_bytes for tile in tiles for frame in tile)
    if nbytes <= batch_bytes or rows == 1:
        whole = [RecordBatch.from_columns(runtime, rows, [concatenate(tile) for tile in tiles])]
        tiles.clear()
        yield whole.pop()
        return
    step = max(min(rows * batch_bytes // nbytes, -(-rows // 2)), 1)
    smaller = [_cut(tiles.pop(0), step) for _ in range(len(tiles))]
    while smaller[0]:
        yield from _side_by_side([own.popleft() for own in smaller], batch_bytes)
