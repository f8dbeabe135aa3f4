"""The logical join: its columns by name, and the types in which its keys are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from spanmem.query.expr.nodes import Expr
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table import schemas, types
from spanmem.table.schemas import find_column

JOIN_TYPES = ("inner", "left", "right", "full", "semi", "anti")
LEFT, RIGHT = 0, 1
SIDES = ("left", "right")


@dataclass(frozen=True)
class JoinColumn:
    """A column of a pair of rows. ``sources`` has its name on each side, or None.

    Only a pair of keys may have both sources. It then has the value of whichever side is there.
    """

    name: str
    sources: tuple[str | None, str | None]

    @property
    def is_shared(self) -> bool:
        return None not in self.sources

    @property
    def side(self) -> int:
        """The first side that has the column."""
        return LEFT if self.sources[LEFT] is not None else RIGHT

    @property
    def source(self) -> str:
        """The column's name on that `side`."""
        name = self.sources[self.side]
        assert name is not None
        return name


@dataclass(frozen=True)
class Residual:
    """A condition that a pair of rows must meet, beside having equal keys, to match.

    ``columns`` says what each name in the predicate means. None of them is shared.
    """

    predicate: Expr
    columns: tuple[JoinColumn, ...]


@dataclass(frozen=True)
class JoinSpec:
    """What a join computes. ``keys`` has the keys of each side; with none, all pairs match."""

    how: str
    nulls_equal: bool
    keys: tuple[tuple[str, ...], ...]
    outputs: tuple[JoinColumn, ...]
    residual: Residual | None = None

    @classmethod
    def of(
        cls,
        sides: Sequence[pa.Schema],
        keys: Sequence[Sequence[str]],
        shared: bool,
        how: str,
        suffix: str,
        nulls_equal: bool,
    ) -> "JoinSpec":
        """Lay out the result's columns: the left side's, and then the right side's.

        With ``shared``, both sides name the keys alike, and they appear once.
        """
        once = keys[LEFT] if shared else ()
        left_names = set(sides[LEFT].names)
        outputs: list[JoinColumn] = []
        for name in sides[LEFT].names:
            from_right = name in once and how in ("right", "full")
            from_left = not (name in once and how == "right")
            sources = name if from_left else None, name if from_right else None
            outputs.append(JoinColumn(name, sources))
        for name in sides[RIGHT].names if how not in ("semi", "anti") else ():
            if name not in once:
                output_name = name + suffix if name in left_names else name
                outputs.append(JoinColumn(output_name, (None, name)))
        return cls(how, nulls_equal, tuple(map(tuple, keys)), tuple(outputs))

    @property
    def makes_pairs(self) -> bool:
        return self.how not in ("semi", "anti")

    def keeps_unmatched(self, side: int) -> bool:
        """Say whether this side's rows are in the result even if they match nothing."""
        return self.how in (("left", "full", "anti") if side == LEFT else ("right", "full"))

    def must_know_matches(self, side: int) -> bool:
        """Say whether this side's rows are kept or dropped by whether any row matches them."""
        return self.keeps_unmatched(side) or (side == LEFT and self.how == "semi")

    def columns_read(self, side: int) -> list[str]:
        """List the columns of one side that the join needs."""
        columns = self.outputs + (self.residual.columns if self.residual else ())
        used = [name for column in columns if (name := column.sources[side]) is not None]
        return list(dict.fromkeys([*self.keys[side], *used]))

    def schema(self, sides: Sequence[pa.Schema]) -> pa.Schema:
        """Return the schema of the result, or raise if the keys cannot be compared."""
        casts = [key_type(sides, names) for names in zip(*self.keys, strict=True)]
        fields = []
        for output in self.outputs:
            field = sides[output.side].field(output.source)
            if output.is_shared:
                cast = casts[self.keys[LEFT].index(output.source)]
                fields.append(pa.field(output.name, cast or field.type))
            else:
                nullable = field.nullable or self.keeps_unmatched(1 - output.side)
                fields.append(field.with_name(output.name).with_nullable(nullable))
        return schemas.with_distinct_names(pa.schema(fields))


def key_type(sides: Sequence[pa.Schema], names: Sequence[str]) -> pa.DataType | None:
    """Return the type that a pair of keys is cast to, or None if their types are the same."""
    a, b = (
        schema[find_column(schema, name, f"the {side} dataset")].type
        for schema, name, side in zip(sides, names, SIDES, strict=True)
    )
    flat = types.is_flat(a) and types.is_flat(b)
    both = flat and types.common(types.plain(a), types.plain(b))
    if not both:
        raise TypeError(
            f"cannot join {names[LEFT]!r} ({a}) with {names[RIGHT]!r} ({b}); "
            + ("cast one to the other's type" if flat else "keys must have flat types")
        )
    return None if a == b else types.unsized(both)


@dataclass(frozen=True, eq=False, repr=False)
class Join(LogicalPlan):
    """The join of two plans. Its rows come in any order."""

    left: LogicalPlan
    right: LogicalPlan
    spec: JoinSpec

    def derive_schema(self) -> pa.Schema:
        return self.spec.schema((self.left.schema, self.right.schema))

    @property
    def inputs(self) -> tuple[LogicalPlan, ...]:
        return self.left, self.right

    def with_inputs(self, inputs: Sequence[LogicalPlan]) -> Self:
        return replace(self, left=inputs[LEFT], right=inputs[RIGHT])
