"""Brings a query's rows to the caller a batch at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Self

import polars as pl
import pyarrow as pa

from spanmem.polars._execution import jobs
from spanmem.polars._execution.ranks import Ranks
from spanmem.polars._sources.frames import to_frame
from spanmem.polars._translation.plans import Query


def stream_frames(
    ranks: Ranks, query: Query, on_end: Callable[[str], None] = lambda account: None
) -> Generator[pl.DataFrame]:
    """Yield the rows in order. ``on_end`` gets the first rank's account of the run."""
    token = ranks.new_token()
    try:
        ranks.run(jobs.open_cursor, query.plan, token)
        for rank in range(ranks.size):
            while not isinstance(found := ranks.ask(rank, jobs.next_table, token), str):
                yield to_frame(found, query.schema)
            if rank == 0:
                on_end(found)
    finally:
        ranks.release(token)


def in_chunks(frames: Iterable[pl.DataFrame], rows: int) -> Generator[pl.DataFrame]:
    """Regroup frames so that each but the last has so many rows."""
    rest: pl.DataFrame | None = None
    for frame in frames:
        rest = frame if rest is None else rest.vstack(frame)
        whole = rest.height - rest.height % rows
        yield from rest.head(whole).iter_slices(rows)
        rest = rest.slice(whole)
    if rest is not None and rest.height:
        yield rest


class FrameIterator:
    """What ``collect_batches`` returns: an iterator of frames that is also an Arrow stream."""

    def __init__(self, frames: Iterator[pl.DataFrame], schema: pl.Schema) -> None:
        self._frames = frames
        self._schema = schema

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pl.DataFrame:
        return next(self._frames)

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        schema = pl.DataFrame(schema=self._schema).to_arrow().schema
        batches = (batch for frame in self for batch in frame.to_arrow().to_batches())
        reader = pa.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(requested_schema)
