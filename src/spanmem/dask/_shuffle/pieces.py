"""What a shuffle's tasks do: cut a frame into pieces by its keys' hash, and join pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from dask.sizeof import sizeof

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._keys.wide_integers import protect_columns
from spanmem.dask._shuffle.partitioning import Array, distribute, route_of


@dataclass(frozen=True)
class _PieceLayout:
    """``groups`` has the positions of the plain columns of each dtype, and ``others`` the rest."""

    names: tuple[Any, ...]
    groups: tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]
    others: tuple[int, ...]


@dataclass(frozen=True)
class _PackedIndex:
    """An index that is a plain column. With a ``span``, the column has positions in that."""

    name: Any
    dtype: np.dtype[Any]
    span: range | None


@dataclass(frozen=True)
class FramePiece:
    """Rows that share no memory with other pieces, so that each spills and is freed alone.

    Plain columns pass through the kernel, and lie end to end in ``data``, which is far quicker to
    measure, send and spill than a frame. pandas takes the ``others`` by row number, so they may
    hold anything.
    """

    layout: _PieceLayout
    rows: int
    data: Array
    others: pd.DataFrame | None
    index: pd.Index | _PackedIndex
    nbytes: int

    def __sizeof__(self) -> int:
        return self.nbytes


def split(
    frame: pd.DataFrame, keys: Sequence[HashKey], total: int, starts: range
) -> list[FramePiece]:
    """A piece for each run of partitions that begins at one of ``starts``, out of ``total``."""
    layout, count, index = _layout(frame), len(frame), frame.index
    series = [column for _, column in frame.items()]
    columns = [series[at].to_numpy() for _, positions in layout.groups for at in positions]
    numbers, labels = np.arange(count, dtype=np.int32 if count < 2**31 else np.int64), None
    if isinstance(index, pd.RangeIndex):
        labels = _PackedIndex(index.name, numbers.dtype, range(index.start, index.stop, index.step))
        columns.append(numbers)
    elif _is_plain(index.dtype):
        labels = _PackedIndex(index.name, index.dtype, None)
        columns.append(index.to_numpy())
    row_bytes = sum(column.itemsize for column in columns)
    others = frame.take(layout.others, axis=1).reset_index(drop=True) if layout.others else None
    taken = [part for part in (others, None if labels else index) if part is not None]
    if taken and not isinstance(index, pd.RangeIndex):
        columns.append(numbers)
    slots: Any = [(0, np.zeros(0, np.uint8))] * len(starts)
    if count:
        slots = distribute(columns, [key.array(frame) for key in keys], route_of(total, starts))
    all_bytes, pieces = row_bytes + sum(map(sizeof, taken)) / max(count, 1), []
    for rows, data in slots:
        mine = data[len(data) - rows * numbers.itemsize :].view(numbers.dtype) if taken else None
        rest = None if others is None else others.take(mine).reset_index(drop=True)
        labelled = labels or _taken(index, mine)
        pieces.append(
            FramePiece(
                layout, rows, data[: rows * row_bytes], rest, labelled, int(rows * all_bytes)
            )
        )
    return pieces


def join(meta: pd.DataFrame, pieces: list[FramePiece]) -> pd.DataFrame:
    # An empty partition often has other dtypes than the rest, which would spread to them.
    filled = [piece for piece in pieces if piece.rows] or [pieces[0]]
    if all(piece.layout == filled[0].layout for piece in filled):
        frame = _frame(meta, filled)
    else:
        frames = protect_columns([_frame(meta, [piece]) for piece in filled])
        frame = concat(frames, ignore_index=True)
    frame.index = _index(filled)
    return frame


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM" and dtype.itemsize <= 8


def _layout(frame: pd.DataFrame) -> _PieceLayout:
    groups, others = dict[np.dtype[Any], list[int]](), list[int]()
    for position, dtype in enumerate(frame.dtypes):
        (groups.setdefault(dtype, []) if _is_plain(dtype) else others).append(position)
    found = tuple((dtype, tuple(positions)) for dtype, positions in groups.items())
    return _PieceLayout(tuple(frame.columns), found, tuple(others))


def _taken(index: pd.Index, rows: Any) -> pd.Index:
    taken = index.take(rows)
    return taken.remove_unused_levels() if isinstance(taken, pd.MultiIndex) else taken


def _frame(meta: pd.DataFrame, pieces: list[FramePiece]) -> pd.DataFrame:
    """The columns of pieces that have one layout."""
    layout, parts, start = pieces[0].layout, [], 0
    for dtype, positions in layout.groups:
        end = start + dtype.itemsize * len(positions)
        blocks = [
            piece.data[start * piece.rows : end * piece.rows]
            .view(dtype)
            .reshape(len(positions), -1)
            for piece in pieces
        ]
        parts.append(pd.DataFrame(np.concatenate(blocks, 1).T, columns=positions, copy=False))
        start = end
    if layout.others:
        others: list[Any] = [piece.others for piece in pieces]
        numbered = [frame.set_axis(layout.others, axis=1) for frame in others]
        parts.append(concat(numbered, uniform=True).reset_index(drop=True))
    rows = pd.DataFrame(index=range(sum(piece.rows for piece in pieces)))
    frame = pd.concat(parts or [rows], axis=1).sort_index(axis=1)
    frame.columns = meta.columns if tuple(meta.columns) == layout.names else list(layout.names)
    return frame if type(meta) is pd.DataFrame else type(meta)(frame)


def _index(pieces: list[FramePiece]) -> pd.Index:
    all_labels = [piece.index for piece in pieces if isinstance(piece.index, _PackedIndex)]
    dtypes = {labels.dtype if labels.span is None else np.dtype(np.int64) for labels in all_labels}
    if len(all_labels) < len(pieces) or len(dtypes) > 1:
        return _chained(
            [_index([p]) if isinstance(p.index, _PackedIndex) else p.index for p in pieces]
        )
    values, done = np.empty(sum(piece.rows for piece in pieces), dtypes.pop()), 0
    for piece, labels in zip(pieces, all_labels, strict=True):
        mine, start = values[done : done + piece.rows], -piece.rows * labels.dtype.itemsize
        mine[:] = piece.data[len(piece.data) + start :].view(labels.dtype)
        if labels.span and (labels.span.start, labels.span.step) != (0, 1):
            mine *= labels.span.step
            mine += labels.span.start
        done += piece.rows
    return pd.Index(values, name=all_labels[0].name, copy=False)


def _chained(indexes: list[pd.Index]) -> pd.Index:
    """Not ``Index.append``, which turns objects into whatever they look like."""
    first = indexes[0]
    if isinstance(first, pd.MultiIndex):
        levels = (_chained([i.get_level_values(n) for i in indexes]) for n in range(first.nlevels))
        codes, labels = zip(*(level.factorize(sort=True) for level in levels), strict=True)
        return pd.MultiIndex(labels, codes, names=first.names, verify_integrity=False)
    frames = [pd.Series(index, dtype=index.dtype).to_frame("labels") for index in indexes]
    values = concat([frame["labels"] for frame in protect_columns(frames)])
    return pd.Index(values, dtype=values.dtype).rename(first.name)
