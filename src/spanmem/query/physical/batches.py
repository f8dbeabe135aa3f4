"""Runs of frames: measured, cut, used up, and wrapped as tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from spanmem.collectives.row_ranges import overlapping_parts
from spanmem.runtime.runtime import Runtime
from spanmem.table.layout import physical_layout_of
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

_Item = TypeVar("_Item")


def table_of(schema: pa.Schema, frames: Sequence[RecordBatch], runtime: Runtime) -> Table:
    table = Table._of(
        runtime, schema, physical_layout_of(schema.types), [frame.batch for frame in frames]
    )
    table._for_expressions = True
    return table


def positional_schema(types: Sequence[pa.DataType]) -> pa.Schema:
    return pa.schema((str(place), type) for place, type in enumerate(types))


def size_of(frames: Sequence[RecordBatch]) -> tuple[int, int]:
    """Bytes and rows."""
    return sum(frame.nbytes for frame in frames), sum(frame.rows for frame in frames)


def drain(items: list[_Item]) -> Iterator[_Item]:
    """Take the items out of a list in order, so that each is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()


def first_rows(frames: Iterator[RecordBatch], count: int) -> Iterator[RecordBatch]:
    while count > 0 and (frame := next(frames, None)):
        yield frame.slice(0, min(count, frame.rows)).compact()
        count -= frame.rows


def regroup_rows(
    frames: Iterator[RecordBatch], sizes: Iterable[int]
) -> Iterator[list[RecordBatch]]:
    """Frames for so many rows at a time, or for what is left of them."""
    frame, done = None, 0
    for size in sizes:
        run = []
        while size and (frame := frame or next(frames, None)):
            rows = min(size, frame.rows - done)
            run.append(frame.slice(done, rows).compact())
            size, done = size - rows, done + rows
            if done == frame.rows:
                frame, done = None, 0
        yield run


def split_among_ranks(
    frame: RecordBatch, first: int, bounds: Sequence[int]
) -> Iterator[tuple[int, RecordBatch]]:
    """Each rank's part of a frame that starts at row ``first``. Rank r's start at ``bounds[r]``."""
    for rank, start, stop in overlapping_parts(bounds, first, first + frame.rows):
        yield rank, frame.slice(bounds[rank] + start - first, stop - start)
