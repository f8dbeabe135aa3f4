"""A rank's share of the edges of one type, checked and spillable."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.construction import replication
from spanmem.graph.construction.chunks import in_budget, piece_rows
from spanmem.graph.storage import validation
from spanmem.graph.storage.attributes import check_name
from spanmem.memory.owner import closed_on_error
from spanmem.runtime.runtime import Runtime
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import DType
from spanmem.store.tensor import DistTensor
from spanmem.table.flat_column import FlatColumn
from spanmem.table.record_batch import RecordBatch

Maker = Callable[[dict[str, Any]], DistTensor]
"""Makes an attribute, with these options for its tensor. All ranks call it together."""


@dataclass
class LocalEdges:
    """``frames`` have the sources, the targets and then the ``columns``: weights, times or both.

    ``names`` has what errors call each of those. ``ends`` has one more than the largest source and
    target. Once ``renumbered``, the edge ids follow the targets, and the rows are in no order.
    ``time_unit`` names what the times count, unless they were given as numbers.
    """

    runtime: Runtime
    names: Sequence[str]
    columns: dict[str, DType]
    attrs: dict[str, Maker] = field(default_factory=dict)
    frames: list[RecordBatch] = field(default_factory=list)
    ends: list[int] = field(default_factory=lambda: [0, 0])
    renumbered: bool = False
    time_unit: str | None = None
    _others: list[list[RecordBatch]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(frame.rows for frame in self.frames)

    def add(self, pieces: Sequence[Array | FlatColumn]) -> None:
        """Copies one edge or more. Ids that are still to be renumbered come as vectors."""
        rows = pieces[0].rows if isinstance(pieces[0], FlatColumn) else len(pieces[0])
        self.frames.append(
            RecordBatch.from_columns(self.runtime, rows, list(self._checked(pieces))).compact()
        )

    def _checked(self, pieces: Sequence[Array | FlatColumn]) -> Iterator[FlatColumn]:
        for side, ids in enumerate(pieces[:2]):
            if not isinstance(ids, FlatColumn):
                ids, end = validation.checked_ids(ids, self.names[side])
                self.ends[side] = max(self.ends[side], end)
            yield ids if isinstance(ids, FlatColumn) else self._copy(ids)
        others = zip(self.columns.items(), pieces[2:], self.names[2:], strict=True)
        for (role, dtype), piece, name in others:
            yield self._copy(validation.checked(role, piece, dtype, name))

    def _copy(self, piece: Array) -> FlatColumn:
        return FlatColumn.from_array(self.runtime, piece, pa.from_numpy_dtype(piece.dtype))

    def spillable(self) -> list[RecordBatch]:
        """A list for an attribute's rows, which `close` empties."""
        self._others.append([])
        return self._others[-1]

    def close(self) -> None:
        for frames in self.frames, *self._others:
            frames.clear()
        self.attrs.clear()


def of_arrays(
    ctx: Context,
    pair: Any,
    weights: Any,
    times: Any,
    edge_attrs: Any = None,
    where: str = "",
    replicated: bool | None = None,
) -> LocalEdges:
    """All ranks call this together. ``where`` ends the names of the arrays in errors."""
    runtime = ctx.runtime
    roles = {k: v for k, v in {"weights": weights, "times": times}.items() if v is not None}
    names = [name + where for name in ("src", "dst", *roles)]

    def read() -> tuple[list[Array], dict[str, InputArray]]:
        if not isinstance(replicated, bool | None):
            raise TypeError(f"replicated must be True, False or None, not {replicated!r:.80}")
        if not _is_pair(pair):
            raise TypeError(f"give the edges{where} as a pair (src, dst), not as {pair!r:.80}")
        given = zip([*pair, *roles.values()], ["ids", "ids", *roles], names, strict=True)
        found = [validation.flat_array(*each, runtime.gpu) for each in given]
        for name, each in zip(names, found, strict=True):
            _check_length(name, len(each), len(found[0]))
        return found, _attributes(ctx, edge_attrs, len(found[0]))

    def gist(found: tuple[list[Array], dict[str, InputArray]]) -> str:
        attributes = [f"attribute {name!r}" for name in found[1]]
        options = [] if replicated is None else [f"{replicated=}"]
        return ", ".join([*names, *attributes, *options])

    def copy() -> None:
        with in_budget(ctx):
            for start, stop in split_rows(range(len(given[0])), piece_rows(runtime)):
                share.add([each[start:stop] for each in given])

    runtime.activate()
    given, rows = check_consistent(ctx, read, gist)
    part = replication.own_part(ctx, given, replicated, where)
    given = [each[part] for each in given]
    forms = {name: (each.dtype, each.shape[1:]) for name, each in rows.items()}
    everyone = all_gather((len(given[0]), [each.dtype for each in given[2:]], forms), ctx)
    counts = [count for count, _, _ in everyone]
    voters = [each for each in everyone if each[0]] or everyone[:1]  # [] has no type of its own
    columns = {
        role: validation.kept_type(role, [types[i] for _, types, _ in voters], names[2 + i])
        for i, role in enumerate(roles)
    }
    share = LocalEdges(runtime, names, columns)
    if "times" in roles and (given_as := voters[0][1][-1]).kind in "Mm":
        share.time_unit = given_as.name
    for name, own in rows.items():
        form = _one_form(name, [forms[name] for _, _, forms in voters])
        share.attrs[name] = partial(_attribute, ctx, own.value[part], counts, form)
    with closed_on_error(share):
        on_all_ranks(ctx, copy)
    return share


def check_time_units(by_edge_type: Mapping[Any, str | None]) -> None:
    """A seed has one time, which is compared with those of every edge type."""
    units = {unit: key for key, unit in by_edge_type.items() if unit}
    if len(units) > 1:
        found = " and ".join(f"{unit} for {key}" for unit, key in units.items())
        raise ValueError(f"the times are {found}; cast them to one unit")


def _is_pair(given: object) -> bool:
    return isinstance(given, Sized) and not isinstance(given, Mapping) and len(given) == 2


def _check_length(name: str, length: int, edges: int) -> None:
    if length != edges:
        raise ValueError(
            f"{name} has a length of {length:,}, but src of {edges:,}; give one value for each "
            "of this rank's edges"
        )


def _attributes(ctx: Context, attrs: Any, edges: int) -> dict[str, InputArray]:
    if attrs is not None and not isinstance(attrs, Mapping):
        raise TypeError(f"edge_attrs must be a dict of names and arrays, not {attrs!r:.80}")
    found = {}
    for name, given in (attrs or {}).items():
        what = f"attribute {check_name(name)!r}"
        rows = given if arrays.is_array(given) else np.asarray(given)
        found[name] = InputArray(rows, ctx.runtime.gpu, f"the rows of {what}")
        _check_length(what, len(rows) if found[name].shape else 0, edges)
    return found


def _one_form(name: str, forms: list[tuple[DType, tuple[int, ...]]]) -> tuple[DType, Any]:
    for dtype, shape in forms:
        if (dtype, shape) != forms[0]:
            raise ValueError(
                f"attribute {name!r} has rows of {forms[0][0]} {forms[0][1]} on one rank, and of "
                f"{dtype} {shape} on another; all ranks must give the same"
            )
    return forms[0]


def _attribute(
    ctx: Context, rows: Any, counts: list[int], form: tuple[DType, Any], options: dict[str, Any]
) -> DistTensor:
    dtype, shape = form
    first, own, runtime = sum(counts[: ctx.rank]), counts[ctx.rank], ctx.runtime
    with closed_on_error(DistTensor((sum(counts), *shape), dtype, **options)) as tensor:
        step, nothing = min(all_gather(piece_rows(runtime), ctx)), np.empty((0, *shape), dtype)
        for start in range(0, max(counts), step):
            ids = np.arange(first + start, first + min(start + step, own))
            tensor.scatter(ids, rows[start : start + step] if len(ids) else nothing)
        tensor.flush()
    return tensor
