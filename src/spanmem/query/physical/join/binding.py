"""Resolves a join's column names to the positions that its operators use."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.expr.nodes import ColumnRef, Expr
from spanmem.query.expr.traversal import substitute
from spanmem.query.logical.join import LEFT, RIGHT, JoinColumn, JoinSpec

Positions = tuple[int | None, int | None]
"""A column's index on each side, or None for a side that does not have it."""


@dataclass(frozen=True)
class BoundResidual:
    """A residual predicate. ``schema`` names its columns, and ``columns`` says where each lies."""

    predicate: Expr
    schema: pa.Schema
    columns: Sequence[Positions]


@dataclass(frozen=True)
class BoundJoin:
    """A join whose columns are resolved to indices. ``types`` and ``keys`` have an entry a side."""

    spec: JoinSpec
    types: tuple[Sequence[pa.DataType], ...]
    keys: tuple[tuple[int, ...], ...]
    outputs: Sequence[Positions]
    residual: BoundResidual | None

    @property
    def needs_pairs(self) -> bool:
        """Whether a row needs all its matches, and not just to know that there is one."""
        return self.spec.makes_pairs or self.residual is not None


def bind(
    spec: JoinSpec, sides: Sequence[pa.Schema], casts: Sequence[pa.DataType | None]
) -> BoundJoin:
    """Bind a join. Keys that have a type in ``casts`` are further columns of their sides."""
    left_types, left_keys = _bind_keys(sides[LEFT], spec.keys[LEFT], casts)
    right_types, right_keys = _bind_keys(sides[RIGHT], spec.keys[RIGHT], casts)

    def positions(column: JoinColumn) -> Positions:
        if column.is_shared:
            key = spec.keys[LEFT].index(column.source)
            return left_keys[key], right_keys[key]
        index = sides[column.side].get_field_index(column.source)
        return (index, None) if column.side == LEFT else (None, index)

    residual = None
    if spec.residual:
        columns = spec.residual.columns
        schema = pa.schema((c.name, sides[c.side].field(c.source).type) for c in columns)
        # A dictionary column has wider codes here than in the logical plan.
        as_bound = {field.name: ColumnRef(field.name, field.type) for field in schema}
        predicate = substitute(spec.residual.predicate, as_bound)
        residual = BoundResidual(predicate, schema, list(map(positions, columns)))
    return BoundJoin(
        spec=spec,
        types=(left_types, right_types),
        keys=(left_keys, right_keys),
        outputs=list(map(positions, spec.outputs)),
        residual=residual,
    )


def _bind_keys(
    schema: pa.Schema, names: Sequence[str], casts: Sequence[pa.DataType | None]
) -> tuple[list[pa.DataType], tuple[int, ...]]:
    """Return one side's column types, with the cast keys appended, and the indices of its keys."""
    column_types = list(schema.types)
    keys = []
    for name, cast in zip(names, casts, strict=True):
        if cast:
            keys.append(len(column_types))
            column_types.append(cast)
        else:
            keys.append(schema.get_field_index(name))
    if not names:  # A constant key makes every row match every other.
        keys.append(len(column_types))
        column_types.append(pa.int8())
    return column_types, tuple(keys)
