"""Joins the converted values of several blocks of text into the columns of one batch.

A call of Arrow costs as much as thousands of values, and a block of a wide table has few rows. So
the columns of a block that are converted alike stay in one array, until a whole batch is ready.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_MIN_CELL_BYTES = 4
"""A value needs an index while it is joined, even if it is a bit or a null."""


@dataclass(frozen=True)
class StackedColumns:
    """The ``values`` of several columns one after another, and the ``lengths`` of those columns."""

    values: pa.Array
    lengths: npt.NDArray[np.int64]


@dataclass(frozen=True)
class ParsedRows:
    """Consecutive rows of one block. One parser always puts the same columns in each group."""

    rows: int
    groups: list[StackedColumns]


def group_into_batches(
    parts: Iterable[ParsedRows], max_bytes: int, columns: int
) -> Iterator[list[ParsedRows]]:
    """Yield runs of parts that make a batch of at most ``max_bytes``, or else are one part."""
    run = list[ParsedRows]()
    total = 0
    for part in parts:
        nbytes = _bytes_in_batch(part, columns)
        if run and total + nbytes > max_bytes:
            yield run
            run, total = [], 0
        run.append(part)
        total += nbytes
        # A long record is counted against the budget only until the next part is asked for.
        if total > max_bytes:
            yield run
            run, total = [], 0
    if run:
        yield run


def _bytes_in_batch(part: ParsedRows, columns: int) -> int:
    """Return the memory that some rows take while they become a batch of so many ``columns``."""
    held = 0
    for group in part.groups:
        held += max(group.values.nbytes, len(group.values) * _MIN_CELL_BYTES)
    # A batch may have columns that the text lacks.
    return max(held, part.rows * columns * _MIN_CELL_BYTES)


def concat_parsed_rows(parts: list[ParsedRows]) -> list[pa.Array]:
    """Return an array for each column of each group, and empty the parts.

    Each array has buffers of its own, so that a column that is dropped or spilled is freed.
    """
    arrays = []
    while parts[0].groups:
        groups = [part.groups.pop(0) for part in parts]
        lengths = np.stack([group.lengths for group in groups])
        values = pa.concat_arrays([group.values for group in groups])
        del groups
        if lengths.shape[1] == 1:
            arrays.append(values)
            continue
        values = values.take(_column_major_indices(lengths))
        start = 0
        for length in lengths.sum(axis=0).tolist():
            arrays.append(pa.concat_arrays([values.slice(start, length)]))  # This copies.
            start += length
    return arrays


def record_batch(columns: list[pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Return a batch that has its ``rows`` even if it has no columns."""
    if not columns:
        return pa.record_batch({"": pa.nulls(rows)}).select([])
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _column_major_indices(lengths: npt.NDArray[np.int64]) -> npt.NDArray[np.int32]:
    """Return the indices that put values in the order of columns, and then of parts.

    ``lengths`` has a row for each part, and the values lie in its order.
    """
    sizes = lengths.T.ravel()
    old_ends = lengths.cumsum().reshape(lengths.shape).T.ravel()
    shifts = (old_ends - sizes.cumsum()).astype(np.int32)
    indices = np.repeat(shifts, sizes)
    indices += np.arange(len(indices), dtype=np.int32)
    return indices
