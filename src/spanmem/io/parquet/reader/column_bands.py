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
from spanmem.table.ops.split import split_rows
from spanmem.table.record_batch import RecordBatch

_MIN_TILE_BYTES = 64 << 10
_MIN_FAN_IN = 8


@dataclass(frozen=True)
class ColumnBand:
    """Some neighbouring columns. ``read`` gives all of their rows, of about ``row_bytes`` each."""

    read: Callable[[], Generator[RecordBatch, None, None]]
    row_bytes: float


def join_bands(bands: Sequence[ColumnBand], batch_bytes: int) -> Generator[RecordBatch, None, None]:
    """Yield the bands' rows side by side, in batches of at most ``batch_bytes`` or of one row.

    Every band is read to its end before the first batch is given.
    """
    bands = _staged(bands, batch_bytes)
    row_bytes = max(sum(band.row_bytes for band in bands), 1)
    tile_rows = max(int(batch_bytes / row_bytes), 1)
    tiles = []
    for band in bands:
        with closing(band.read()) as batches:
            tiles.append(_into_tiles(batches, tile_rows))
    while tiles[0]:
        yield from _side_by_side([band_tiles.popleft() for band_tiles in tiles], batch_bytes)


def _staged(bands: Sequence[ColumnBand], batch_bytes: int) -> Sequence[ColumnBand]:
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


def _into_tiles(batches: Iterable[RecordBatch], tile_rows: int) -> deque[list[RecordBatch]]:
    """Divide a band into tiles, each a list of the batches that hold ``tile_rows`` rows."""
    tiles: deque[list[RecordBatch]] = deque()
    position = 0
    for batch in batches:
        cuts = range(tile_rows - position % tile_rows, batch.rows, tile_rows)
        parts = [batch]
        if cuts:
            parts = list(split_rows(batch, [0, *cuts, batch.rows]))
        for part in parts:
            if position % tile_rows == 0:
                tiles.append([])
            tiles[-1].append(part)
            position += part.rows
    return tiles


def _side_by_side(tiles: list[list[RecordBatch]], batch_bytes: int) -> Iterator[RecordBatch]:
    """Join one tile of each band. Rows that prove larger than was thought are cut again."""
    runtime = tiles[0][0].runtime
    rows = sum(batch.rows for batch in tiles[0])
    nbytes = sum(batch.stored_bytes for tile in tiles for batch in tile)
    if nbytes <= batch_bytes or rows == 1:
        whole = [RecordBatch.from_columns(runtime, rows, [concatenate(tile) for tile in tiles])]
        tiles.clear()
        yield whole.pop()
        return
    tile_rows = max(min(rows * batch_bytes // nbytes, -(-rows // 2)), 1)
    smaller = [_into_tiles(tiles.pop(0), tile_rows) for _ in range(len(tiles))]
    while smaller[0]:
        yield from _side_by_side([band_tiles.popleft() for band_tiles in smaller], batch_bytes)
