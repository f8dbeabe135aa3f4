"""An aggregate of a column, as the operators take it."""

from dataclasses import dataclass

import pyarrow as pa

from spanmem.query.expr.nodes import Options


@dataclass(frozen=True)
class AggregateSpec:
    """``function`` of ``column``, giving ``field``. With no column, it counts rows."""

    field: pa.Field
    column: str | None
    function: str
    options: Options = ()

    def __str__(self) -> str:
        arguments = ", ".join(map(str, (self.column or "", *self.options)))
        return f"{self.field.name} = {self.function}({arguments})"
