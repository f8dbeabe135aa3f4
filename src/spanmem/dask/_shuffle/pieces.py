"""What a shuffle's tasks do: split a frame by the hash of its keys, and concatenate the pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from dask.sizeof import sizeof

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._keys.wide_integers import protect_columns
from spanmem.dask._shuffle.partitioning import (
    HostArray,
    PackedColumns,
    partition_columns,
    route_for,
)


@dataclass(frozen=True)
class _PieceLayout:
    """Says which of a frame's columns are plain: NumPy values of at most 8 bytes each."""

    names: tuple[Any, ...]
    plain: tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]
    """Each plain dtype, with the positions of its columns."""
    others: tuple[int, ...]
    """The positions of the remaining columns."""


@dataclass(frozen=True)
class _PackedIndex:
    """Describes an index that is packed as the last plain column of a piece."""

    name: Any
    dtype: np.dtype[Any]
    labels: range | None
    """The labels of a ``RangeIndex``. The packed column then has positions in this range."""


@dataclass(frozen=True)
class FramePiece:
    """Rows that share no memory with other pieces, so that each spills and is freed alone.

    Plain columns pass through the kernel, and lie end to end in ``data``, which is far quicker to
    measure, send and spill than a frame. pandas takes the ``others`` by row number, so they may
    hold anything.
    """

    layout: _PieceLayout
    rows: int
    data: HostArray
    others: pd.DataFrame | None
    index: pd.Index | _PackedIndex
    nbytes: int

    def __sizeof__(self) -> int:
        return self.nbytes


def split_frame(
    frame: pd.DataFrame, keys: Sequence[HashKey], total: int, starts: range
) -> list[FramePiece]:
    """Return a piece for each range of partitions that begins at one of ``starts``.

    ``total`` is the number of partitions in the whole shuffle.
    """
    layout = _layout_of(frame)
    index = frame.index
    row_numbers = np.arange(len(frame), dtype=np.int32 if len(frame) < 2**31 else np.int64)

    # The kernel moves the plain columns, and the index too if it is plain or a range.
    series = [column for _, column in frame.items()]
    columns = []
    for _, positions in layout.plain:
        columns += [series[position].to_numpy() for position in positions]
    packed_index = None
    if isinstance(index, pd.RangeIndex):
        labels = range(index.start, index.stop, index.step)
        packed_index = _PackedIndex(index.name, row_numbers.dtype, labels)
        columns.append(row_numbers)
    elif _is_plain(index.dtype):
        packed_index = _PackedIndex(index.name, index.dtype, None)
        columns.append(index.to_numpy())
    packed_row_bytes = sum(column.itemsize for column in columns)

    # pandas takes the rest, for which each slot must end with its rows' numbers.
    others = None
    unpacked = []
    if layout.others:
        others = frame.take(layout.others, axis=1).reset_index(drop=True)
        unpacked.append(others)
    if packed_index is None:
        unpacked.append(index)
    if unpacked and not isinstance(index, pd.RangeIndex):
        columns.append(row_numbers)
    row_bytes = packed_row_bytes + sum(map(sizeof, unpacked)) / max(len(frame), 1)

    if len(frame):
        key_arrays = [key.array(frame) for key in keys]
        slots = partition_columns(columns, key_arrays, route_for(total, starts))
    else:
        slots = [PackedColumns(0, np.zeros(0, np.uint8))] * len(starts)

    pieces = []
    for rows, data in slots:
        taken = _last_column(data, rows, row_numbers.dtype) if unpacked else None
        piece = FramePiece(
            layout=layout,
            rows=rows,
            data=data[: rows * packed_row_bytes],
            others=None if others is None else others.take(taken).reset_index(drop=True),
            index=packed_index or _take_labels(index, taken),
            nbytes=int(rows * row_bytes),
        )
        pieces.append(piece)
    return pieces


def concat_pieces(meta: pd.DataFrame, pieces: list[FramePiece]) -> pd.DataFrame:
    """Return a frame with the rows of the pieces, in order."""
    # An empty partition often has other dtypes than the rest, which would spread to them.
    filled = [piece for piece in pieces if piece.rows] or [pieces[0]]
    if all(piece.layout == filled[0].layout for piece in filled):
        frame = _concat_columns(meta, filled)
    else:
        frames = protect_columns([_concat_columns(meta, [piece]) for piece in filled])
        frame = concat(frames, ignore_index=True)
    frame.index = _concat_index(filled)
    return frame


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM" and dtype.itemsize <= 8


def _layout_of(frame: pd.DataFrame) -> _PieceLayout:
    plain: dict[np.dtype[Any], list[int]] = {}
    others = []
    for position, dtype in enumerate(frame.dtypes):
        if _is_plain(dtype):
            plain.setdefault(dtype, []).append(position)
        else:
            others.append(position)
    return _PieceLayout(
        names=tuple(frame.columns),
        plain=tuple((dtype, tuple(positions)) for dtype, positions in plain.items()),
        others=tuple(others),
    )


def _last_column(data: HostArray, rows: int, dtype: np.dtype[Any]) -> HostArray:
    return data[len(data) - rows * dtype.itemsize :].view(dtype)


def _take_labels(index: pd.Index, rows: Any) -> pd.Index:
    taken = index.take(rows)
    return taken.remove_unused_levels() if isinstance(taken, pd.MultiIndex) else taken


def _concat_columns(meta: pd.DataFrame, pieces: list[FramePiece]) -> pd.DataFrame:
    """Return the columns of pieces that have one layout, with the rows numbered from 0."""
    layout = pieces[0].layout
    parts = []  # Their columns are named by position, until they have been put in order.
    start = 0  # The bytes, for each row, of the dtypes that are packed before this one.
    for dtype, positions in layout.plain:
        stop = start + dtype.itemsize * len(positions)
        blocks = []
        for piece in pieces:
            values = piece.data[start * piece.rows : stop * piece.rows].view(dtype)
            blocks.append(values.reshape(len(positions), -1))
        parts.append(pd.DataFrame(np.concatenate(blocks, 1).T, columns=positions, copy=False))
        start = stop
    if layout.others:
        others: list[Any] = [piece.others for piece in pieces]
        numbered = [frame.set_axis(layout.others, axis=1) for frame in others]
        parts.append(concat(numbered, uniform=True).reset_index(drop=True))
    if not parts:
        parts.append(pd.DataFrame(index=range(sum(piece.rows for piece in pieces))))
    frame = pd.concat(parts, axis=1).sort_index(axis=1)
    frame.columns = meta.columns if tuple(meta.columns) == layout.names else list(layout.names)
    return frame if type(meta) is pd.DataFrame else type(meta)(frame)


def _concat_index(pieces: list[FramePiece]) -> pd.Index:
    packed = [piece.index for piece in pieces if isinstance(piece.index, _PackedIndex)]
    dtypes = {index.dtype if index.labels is None else np.dtype(np.int64) for index in packed}
    if len(packed) < len(pieces) or len(dtypes) > 1:
        return _append_indexes([_index_of(piece) for piece in pieces])

    values = np.empty(sum(piece.rows for piece in pieces), dtypes.pop())
    first_row = 0
    for piece, index in zip(pieces, packed, strict=True):
        part = values[first_row : first_row + piece.rows]
        part[:] = _last_column(piece.data, piece.rows, index.dtype)
        if index.labels and (index.labels.start, index.labels.step) != (0, 1):
            part *= index.labels.step
            part += index.labels.start
        first_row += piece.rows
    return pd.Index(values, name=packed[0].name, copy=False)


def _index_of(piece: FramePiece) -> pd.Index:
    return _concat_index([piece]) if isinstance(piece.index, _PackedIndex) else piece.index


def _append_indexes(indexes: list[pd.Index]) -> pd.Index:
    """Concatenate indexes. ``Index.append`` would turn objects into whatever they look like."""
    first = indexes[0]
    if isinstance(first, pd.MultiIndex):
        codes, levels = [], []
        for position in range(first.nlevels):
            values = _append_indexes([index.get_level_values(position) for index in indexes])
            level_codes, level = values.factorize(sort=True)
            codes.append(level_codes)
            levels.append(level)
        return pd.MultiIndex(levels, codes, names=first.names, verify_integrity=False)
    frames = [pd.Series(index, dtype=index.dtype).to_frame("labels") for index in indexes]
    values = concat([frame["labels"] for frame in protect_columns(frames)])
    return pd.Index(values, dtype=values.dtype).rename(first.name)
