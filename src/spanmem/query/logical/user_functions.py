"""The nodes for users' functions that no rule may move, or move anything past.

Nothing is known of what a function that is called on each batch reads. So it gets all of its
input's columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.query.logical.nodes import Filter
from spanmem.query.logical.plan import UnaryPlan
from spanmem.table.interop import pandas_index
from spanmem.table.table import Table

Function = Callable[[Table], Any]


@dataclass(frozen=True, eq=False, repr=False)
class RankFilter(Filter):
    """A filter whose predicate has other values on other ranks."""


@dataclass(frozen=True, eq=False, repr=False)
class _CallsFunctions(UnaryPlan):
    shown: pa.Schema
    """The input's schema as the function first saw it. A rule may change the input's metadata."""


@dataclass(frozen=True, eq=False, repr=False)
class FunctionFilter(_CallsFunctions):
    """The rows for which a function is true, and not null."""

    function: Function

    def derive_schema(self) -> pa.Schema:
        return pandas_index.restated(self.shown)


@dataclass(frozen=True)
class FunctionColumn:
    """A column that a function makes. ``function`` may also be a constant."""

    field: pa.Field
    function: Any
    only_value: str | None
    """The ``repr`` of what the function gave for an empty table, if that was one value."""


@dataclass(frozen=True, eq=False, repr=False)
class FunctionColumns(_CallsFunctions):
    """The rows with columns added or replaced.

    A function sees the input, and the columns with new names that come before its own.
    """

    columns: tuple[FunctionColumn, ...]

    def derive_schema(self) -> pa.Schema:
        made = {each.field.name: each.field for each in self.columns}
        fields = {field.name: field for field in self.shown} | made
        return pandas_index.restated(pa.schema(fields.values(), self.shown.metadata), replaced=made)


@dataclass(frozen=True, eq=False, repr=False)
class MapBatches(_CallsFunctions):
    """The tables, of the schema ``result``, that a function makes of each batch."""

    function: Function
    result: pa.Schema
    keeps_index: bool
    """Whether the unnamed index of a pandas frame that the function gives is a column."""

    def derive_schema(self) -> pa.Schema:
        return pandas_index.without_range(self.result)
