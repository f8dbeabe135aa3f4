"""The nodes of an expression. They are immutable, compare by value, and pickle."""

import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field

import pyarrow as pa

MAX_DEPTH = 100
"""The deepest expression that may be put in a plan, so that code may recurse over one."""

Options = tuple[Hashable, ...]
"""The settings of a call that are no expressions, such as a rounding mode."""


@dataclass(frozen=True)
class ColumnRef:
    """A column of the input, by its name."""

    name: str
    type: pa.DataType = field(hash=False)  # An extension type may not be hashable.


@dataclass(frozen=True)
class Literal:
    """A constant, which may be null, or a list as in ``is_in``."""

    value: pa.Scalar = field(compare=False)
    _bits: bytes = field(init=False, repr=False)
    """What is compared, since pyarrow takes -0.0 for 0.0 and no NaN for another."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_bits", pickle.dumps(pa.repeat(self.value, 1)))

    @property
    def type(self) -> pa.DataType:
        return self.value.type


@dataclass(frozen=True)
class Call:
    """A call of a scalar function, which computes each row's result from that row alone."""

    function: str
    arguments: tuple["Expr", ...]
    type: pa.DataType = field(hash=False)
    options: Options = ()


Expr = ColumnRef | Literal | Call


@dataclass(frozen=True)
class AggregateCall:
    """A call of an aggregate function. Only "count" may have no argument, and then counts rows."""

    function: str
    argument: Expr | None
    type: pa.DataType = field(hash=False)
    options: Options = ()


NamedExprs = tuple[tuple[str, Expr], ...]
"""The columns that a projection makes, in order, each with its name."""


def column(schema: pa.Schema, name: str) -> ColumnRef:
    """Refer to a column of a schema."""
    return ColumnRef(name, schema.field(name).type)
