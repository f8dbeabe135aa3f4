"""Reads this rank's edges from arrays, for ``from_edges``."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.graph.construction import replication
from spanmem.graph.construction.chunks import arrays_in_budget, chunk_rows
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.storage import validation
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import DType
from spanmem.store.tensor import DistTensor

_RowType = tuple[DType, tuple[int, ...]]
"""The dtype and the shape of an attribute's row."""


@dataclass(frozen=True)
class _EdgeArrayTypes:
    """What a rank tells the others of its arrays, so that all choose the same dtypes."""

    edge_count: int
    value_dtypes: dict[str, DType]
    attribute_rows: dict[str, _RowType]


def read_edge_arrays(
    ctx: Context,
    pair: Any,
    *,
    weights: Any,
    times: Any,
    edge_attrs: Any,
    replicated: bool | None,
    where: str = "",
) -> LocalEdges:
    """Check and copy this rank's edges, ``pair = (src, dst)``. All ranks call this together.

    Attributes are not copied until their tensors are made. In errors, ``where`` follows the name of
    each array.
    """
    values = {"weights": weights, "times": times}
    values = {role: given for role, given in values.items() if given is not None}
    labels = [name + where for name in ("src", "dst", *values)]

    def check() -> tuple[list[Array], dict[str, InputArray]]:
        if not isinstance(replicated, bool | None):
            raise TypeError(f"replicated must be True, False or None, not {replicated!r:.80}")
        if not isinstance(pair, Sized) or isinstance(pair, Mapping) or len(pair) != 2:
            raise TypeError(f"give the edges{where} as a pair (src, dst), not as {pair!r:.80}")
        columns = _flat_columns(ctx, pair, values, labels)
        return columns, _check_attributes(ctx, edge_attrs, len(columns[0]))

    def describe(checked: tuple[list[Array], dict[str, InputArray]]) -> str:
        _, attributes = checked
        parts = [*labels, *(f"attribute {name!r}" for name in attributes)]
        if replicated is not None:
            parts.append(f"{replicated=}")
        return ", ".join(parts)

    ctx.runtime.activate()
    columns, attributes = check_consistent(ctx, check, describe)
    own_part = replication.own_part(ctx, columns, replicated, where)
    columns = [column[own_part] for column in columns]

    own_types = _EdgeArrayTypes(
        edge_count=len(columns[0]),
        value_dtypes={role: column.dtype for role, column in zip(values, columns[2:], strict=True)},
        attribute_rows={name: (rows.dtype, rows.shape[1:]) for name, rows in attributes.items()},
    )
    all_types = all_gather(own_types, ctx)
    counts = [types.edge_count for types in all_types]
    # An empty list has no type of its own, so only ranks with edges have a say.
    deciding = [types for types in all_types if types.edge_count] or all_types[:1]

    value_dtypes = {}
    for role in values:
        given_dtypes = [types.value_dtypes[role] for types in deciding]
        value_dtypes[role] = validation.stored_dtype(role, given_dtypes, role + where)
    edges = LocalEdges(ctx.runtime, labels, value_dtypes)
    if "times" in values:
        edges.time_unit = validation.time_unit_of(deciding[0].value_dtypes["times"])
    for name, rows in attributes.items():
        row_type = _common_row_type(name, [types.attribute_rows[name] for types in deciding])
        own_rows = rows.value[own_part]
        edges.attribute_makers[name] = partial(_attribute_tensor, own_rows, counts, row_type)

    def copy() -> None:
        with arrays_in_budget(ctx):
            for start, stop in split_rows(range(len(columns[0])), chunk_rows(ctx.runtime)):
                edges.append([column[start:stop] for column in columns])

    with closed_on_error(edges):
        on_all_ranks(ctx, copy)
    return edges


def _flat_columns(
    ctx: Context, pair: Any, values: Mapping[str, Any], labels: list[str]
) -> list[Array]:
    """Return the sources, the targets and the values as arrays of one length."""
    roles = ["ids", "ids", *values]
    columns = [
        validation.flat_array(given, role, label, ctx.runtime.gpu)
        for given, role, label in zip([*pair, *values.values()], roles, labels, strict=True)
    ]
    for label, column in zip(labels, columns, strict=True):
        _check_length(label, len(column), len(columns[0]))
    return columns


def _check_length(what: str, length: int, edge_count: int) -> None:
    if length != edge_count:
        raise ValueError(
            f"{what} has a length of {length:,}, but src of {edge_count:,}; give one value for "
            "each of this rank's edges"
        )


def _check_attributes(ctx: Context, attrs: Any, edge_count: int) -> dict[str, InputArray]:
    if attrs is not None and not isinstance(attrs, Mapping):
        raise TypeError(f"edge_attrs must be a dict of names and arrays, not {attrs!r:.80}")
    checked = {}
    for name, given in (attrs or {}).items():
        what = f"attribute {validation.check_attribute_name(name)!r}"
        rows = given if arrays.is_array(given) else np.asarray(given)
        checked[name] = InputArray(rows, ctx.runtime.gpu, f"the rows of {what}")
        _check_length(what, len(rows) if checked[name].shape else 0, edge_count)
    return checked


def _common_row_type(name: str, by_rank: list[_RowType]) -> _RowType:
    first_dtype, first_shape = by_rank[0]
    for dtype, shape in by_rank:
        if (dtype, shape) != by_rank[0]:
            raise ValueError(
                f"attribute {name!r} has rows of {first_dtype} {first_shape} on one rank, and of "
                f"{dtype} {shape} on another; all ranks must give the same"
            )
    return by_rank[0]


def _attribute_tensor(
    rows: Any, counts: list[int], row_type: _RowType, options: GraphTensorOptions
) -> DistTensor:
    """Make a tensor of all ranks' rows, by edge id. ``counts`` has each rank's number of edges."""
    ctx = options.ctx
    dtype, row_shape = row_type
    first_id = sum(counts[: ctx.rank])
    no_rows = np.empty((0, *row_shape), dtype)
    with closed_on_error(options.new_tensor((sum(counts), *row_shape), dtype)) as tensor:
        # A scatter is collective, so every rank makes as many as the one with the most edges.
        step = min(all_gather(chunk_rows(ctx.runtime), ctx))
        for start in range(0, max(counts), step):
            stop = min(start + step, counts[ctx.rank])
            ids = np.arange(first_id + start, first_id + stop)
            tensor.scatter(ids, rows[start:stop] if len(ids) else no_rows)
        tensor.flush()
    return tensor
