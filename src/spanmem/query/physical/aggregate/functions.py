"""An aggregate of a column, as the operators take it."""

from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.expr.nodes import Options
from spanmem.query.functions.aggregates import AGGREGATES, result_type
from spanmem.table.flat_column import INT64
from spanmem.table.schemas import find_column


@dataclass(frozen=True)
class AggregateSpec:
    """``function`` of ``column``, giving ``field``. With no column, it counts rows."""

    field: pa.Field
    column: str | None
    function: str
    options: Options = ()

    @classmethod
    def parse(cls, schema: pa.Schema, name: str, given: object) -> "AggregateSpec":
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise TypeError(f"give {name} as (column, aggregate), not as {given!r}")
        column, function = given
        if not isinstance(function, str) or function not in AGGREGATES:
            raise ValueError(
                f"{function!r} is not an aggregate, for {name} of column {column!r}; "
                f"choose from {', '.join(AGGREGATES)}"
            )
        if column is None and function != "count":
            raise ValueError(f"{function} needs a column, for {name}; only count takes None")
        type = INT64 if column is None else schema[find_column(schema, column, "the dataset")].type
        if (result := result_type(function, type)) is None:
            raise TypeError(f"cannot take the {function} of column {column!r}, which is {type}")
        return cls(pa.field(name, result), column, function)

    def __str__(self) -> str:
        arguments = ", ".join(map(str, (self.column or "", *self.options)))
        return f"{self.field.name} = {self.function}({arguments})"
