"""The nodes of a logical plan, but for the join.

Rows have an order: by rank, and then within each rank. A node keeps it unless it says otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.scan.source import FileSource
from spanmem.query.expr.nodes import AggregateCall, ColumnRef, Expr, NamedExprs, column
from spanmem.query.logical.plan import LogicalPlan, UnaryPlan
from spanmem.table import schemas
from spanmem.table.interop import pandas_index

ROW_INDEX_TYPE = pa.int64()


@dataclass(frozen=True, eq=False, repr=False)
class Scan(LogicalPlan):
    """The rows of some files. The source says which columns are read."""

    source: FileSource

    def derive_schema(self) -> pa.Schema:
        return self.source.schema


class RowsHandle(Protocol):
    """Stands for rows in memory, which a plan does not own."""

    @property
    def schema(self) -> pa.Schema: ...

    def open(self, ctx: Context) -> Any:
        """Return the `MemoryScan` of this rank's share. This makes no collective call."""


@dataclass(frozen=True, eq=False, repr=False)
class InMemory(LogicalPlan):
    """Rows that are in memory."""

    rows: RowsHandle

    def derive_schema(self) -> pa.Schema:
        return self.rows.schema


@dataclass(frozen=True, eq=False, repr=False)
class Filter(UnaryPlan):
    """The rows for which a predicate is true, and not null."""

    predicate: Expr

    def derive_schema(self) -> pa.Schema:
        return pandas_index.restated(self.input.schema)


@dataclass(frozen=True, eq=False, repr=False)
class Project(UnaryPlan):
    """Columns that are chosen or computed from each row. There may be none."""

    columns: NamedExprs

    def derive_schema(self) -> pa.Schema:
        return projected_schema(self.input.schema, self.columns)


def projected_schema(source: pa.Schema, columns: NamedExprs) -> pa.Schema:
    """Return the schema of a projection. A column that is only chosen keeps its metadata."""
    fields, changed = [], []
    for name, expr in columns:
        if not isinstance(expr, ColumnRef):
            fields.append(pa.field(name, expr.type))
            changed.append(name)
        elif expr.name != name:
            fields.append(source.field(expr.name).with_name(name))
            changed.append(name)
        else:
            fields.append(source.field(name))
    return pandas_index.restated(pa.schema(fields, source.metadata), replaced=changed)


def select(plan: LogicalPlan, names: Sequence[str]) -> LogicalPlan:
    """Return a plan of only these columns, in this order."""
    if list(names) == plan.schema.names:
        return plan
    return Project(plan, tuple((name, column(plan.schema, name)) for name in names))


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(UnaryPlan):
    """The keys and the aggregates of each group, in any order. With no keys there is one row."""

    keys: tuple[str, ...]
    aggregates: tuple[tuple[str, AggregateCall], ...]

    def derive_schema(self) -> pa.Schema:
        results = [pa.field(name, call.type) for name, call in self.aggregates]
        return pa.schema([*map(self.input.schema.field, self.keys), *results])


@dataclass(frozen=True, eq=False, repr=False)
class _MovesRows(UnaryPlan):
    """The base of the nodes that give their input's columns, with rows at other positions."""

    def derive_schema(self) -> pa.Schema:
        return pandas_index.without_range(self.input.schema)


@dataclass(frozen=True, eq=False, repr=False)
class Distinct(_MovesRows):
    """One row for each value of the keys, in any order."""

    keys: tuple[str, ...]
    keep: Literal["any", "first"] = "any"


@dataclass(frozen=True)
class SortKey:
    """A column to sort by. NaNs are above all numbers."""

    name: str
    descending: bool = False
    nulls_first: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Sort(_MovesRows):
    """The rows in a stable order. With a ``limit``, only so many of the first are given."""

    keys: tuple[SortKey, ...]
    limit: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Slice(_MovesRows):
    """The rows from ``offset`` on: ``length`` of them, or with None all.

    A negative offset counts from the end. Positions before the first row count towards the length.
    """

    offset: int
    length: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Repartition(_MovesRows):
    """The rows, hash-partitioned on some keys. With no number of partitions, any will do."""

    keys: tuple[str, ...]
    partitions: int | None


@dataclass(frozen=True, eq=False, repr=False)
class RowIndex(UnaryPlan):
    """The rows with a further first column, which numbers them from ``offset`` on as int64."""

    name: str
    offset: int = 0

    def derive_schema(self) -> pa.Schema:
        schema = pandas_index.without_range(self.input.schema)
        return schema.insert(0, pa.field(self.name, ROW_INDEX_TYPE))


@dataclass(frozen=True, eq=False, repr=False)
class Union(LogicalPlan):
    """The rows of each part in turn. The parts have the same columns, in the same order."""

    parts: tuple[LogicalPlan, ...]

    def derive_schema(self) -> pa.Schema:
        schema = self.parts[0].schema
        for index, part in enumerate(self.parts):
            schema = schemas.merge(schema, part.schema, "dataset 0", f"dataset {index}")
        return pandas_index.without_range(schema)

    @property
    def inputs(self) -> tuple[LogicalPlan, ...]:
        return self.parts

    def with_inputs(self, inputs: Sequence[LogicalPlan]) -> Self:
        return replace(self, parts=tuple(inputs))
