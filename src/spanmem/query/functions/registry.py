"""The scalar functions that a `Call` can name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr, Options
from spanmem.table.column import Column


@dataclass(frozen=True)
class ScalarFunction:
    """A function of each row's values. It has a ``polars`` form, a ``columns`` form, or both."""

    name: str
    result_type: Callable[[Sequence[Expr], Options], pa.DataType]
    polars: Callable[..., Any] | None = None
    """Makes Polars' expression, from the call and then its arguments as Polars' expressions."""
    columns: Callable[..., Column] | None = None
    """Computes on either device, from the call and then its arguments as `Column`s or scalars."""
    cuda: Callable[[Call], Any] | None = None
    """Gives the C++ of a call, or None if there is none for its types and options."""
    can_fail: Callable[[Call], bool] = lambda call: False
    """Says whether some value makes a call raise, so that it must see no rows but its own."""


_FUNCTIONS: dict[str, ScalarFunction] = {}


def register(function: ScalarFunction) -> None:
    _FUNCTIONS[function.name] = function


def lookup(name: str) -> ScalarFunction:
    return _FUNCTIONS[name]
