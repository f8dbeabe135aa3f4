"""Joins the converted values of several blocks of text into the columns of one batch.

A call of Arrow costs as much as thousands of values, and a block of a wide table has few rows. So
the columns of a block that are converted alike stay in one array, until a whole batch is ready.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_LEAST_CELL_BYTES = 4
"""A value needs an index while it is joined, even if it is a bit or a null."""


@dataclass(frozen=True)
class StackedColumns:
    """The ``values`` of several columns one after another, and the ``lengths`` of those columns."""

    values: pa.Array
    lengths: npt.NDArray[np.int64]


@dataclass(frozen=True)
class ParsedRows:
    """Consecutive rows. All pieces of one parser have the same columns in the same ``groups``."""

    rows: int
    groups: list[StackedColumns]


def batched(
    pieces: Iterable[ParsedRows], max_bytes: int, columns: int
) -> Iterator[list[ParsedRows]]:
    """Yield runs of pieces that make a batch of at most ``max_bytes``, or else are one piece."""
    run, total = list[ParsedRows](), 0
    for piece in pieces:
        held = sum(max(g.values.nbytes, len(g.values) * _LEAST_CELL_BYTES) for g in piece.groups)
        # A batch may have columns that the text lacks.
        nbytes = max(held, piece.rows * columns * _LEAST_CELL_BYTES)
        if run and total + nbytes > max_bytes:
            yield run
            run, total = [], 0
        run.append(piece)
        total += nbytes
        if total > max_bytes:  # a long record, which is counted only until the next is asked for
            yield run
            run, total = [], 0
    if run:
        yield run


def join_pieces(pieces: list[ParsedRows]) -> list[pa.Array]:
    """Return an array for each column of each group, and empty the pieces.

    Each array has buffers of its own, so that a column that is dropped or spilled is freed.
    """
    arrays = []
    while pieces[0].groups:
        groups = [piece.groups.pop(0) for piece in pieces]
        lengths = np.stack([group.lengths for group in groups])
        values = pa.concat_arrays([group.values for group in groups])
        del groups
        if lengths.shape[1] == 1:
            arrays.append(values)
            continue
        values = values.take(_by_column(lengths))
        start = 0
        for length in lengths.sum(axis=0).tolist():
            arrays.append(pa.concat_arrays([values.slice(start, length)]))  # which copies
            start += length
    return arrays


def record_batch(columns: list[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Return a batch that has its ``rows`` even if it has no columns."""
    if not columns:
        return pa.record_batch({"": pa.nulls(rows)}).select([])
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _by_column(lengths: npt.NDArray[np.int64]) -> npt.NDArray[np.int32]:
    """Return the indices that put values in the order of columns, and then of pieces.

    ``lengths`` has a row for each piece, and the values lie in its order.
    """
    sizes = lengths.T.ravel()
    old_ends = lengths.cumsum().reshape(lengths.shape).T.ravel()
    shifts = (old_ends - sizes.cumsum()).astype(np.int32)
    indices = np.repeat(shifts, sizes)
    indices += np.arange(len(indices), dtype=np.int32)
    return indices
