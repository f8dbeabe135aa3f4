"""The scalar functions that a `Call` can name."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import Call, Expr, Options
from spanmem.query.functions.cuda import CudaForm
from spanmem.query.functions.numpy_forms import NumpyForm
from spanmem.table.column import Column

TypeRule = Callable[[Sequence[Expr], Options], pa.DataType]

_DEFINING_MODULES = (
    "scalar.logic",
    "scalar.comparisons",
    "scalar.arithmetic",
    "scalar.rounding",
    "scalar.casts",
    "scalar.conditionals",
    "scalar.temporal",
    "scalar.text",
    "scalar.host_only",
    "column_functions",
)


def always(call: Call) -> bool:
    return True


def never(call: Call) -> bool:
    return False


def boolean(arguments: Sequence[Expr], options: Options) -> pa.DataType:
    """The type rule of a predicate."""
    return pa.bool_()


def first_type(arguments: Sequence[Expr], options: Options) -> pa.DataType:
    """The type rule of a function whose result has the type of its first argument."""
    return arguments[0].type


@dataclass(frozen=True)
class ScalarFunction:
    """A function of each row's values. It has a ``polars`` form, a ``columns`` form, or both."""

    name: str
    result_type: TypeRule
    polars: Callable[..., Any] | None = None
    """Makes Polars' expression, from the call and then its arguments as Polars' expressions."""
    columns: Callable[..., Column] | None = None
    """Computes on either device, from the call and then its arguments as `Column`s or scalars.

    One argument at least is a `Column`.
    """
    cuda: CudaForm | None = None
    can_fail: Callable[[Call], bool] = never
    """Says whether some value makes a call raise, so that it must see no rows but its own."""
    prefers_columns: Callable[[Call], bool] = always
    """Says whether ``columns`` gives Polars' answer for a call, if there are both forms."""
    numpy: NumpyForm | None = None
    """A faster way to the same answer, which a CPU rank tries first."""
    symbol: str = ""
    """The operator that `explain` shows in place of the name."""


_FUNCTIONS: dict[str, ScalarFunction] = {}


def register(function: ScalarFunction) -> None:
    _FUNCTIONS[function.name] = function


def lookup(name: str) -> ScalarFunction:
    """Return a function's entry. The modules that define the entries load on first use."""
    for module in _DEFINING_MODULES:
        if name in _FUNCTIONS:
            break
        importlib.import_module(f"{__package__}.{module}")
    return _FUNCTIONS[name]


def call(name: str, *arguments: Expr, options: Options = ()) -> Call:
    """Make a call of a function, with the type that its rule gives."""
    return Call(name, arguments, lookup(name).result_type(arguments, options), options)
