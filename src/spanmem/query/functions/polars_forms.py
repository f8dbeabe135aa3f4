"""Turns expressions into Polars' own. Polars is imported only when one of these is called."""

import signal
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import pyarrow as pa

from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal, Options
from spanmem.query.functions.cuda import CudaForm
from spanmem.query.functions.registry import (
    ScalarFunction,
    TypeRule,
    always,
    lookup,
    register,
)

PolarsForm = Callable[..., Any]


@cache
def polars() -> Any:
    """Import and return the module ``polars``."""
    import polars

    # Polars' handler of Ctrl-C has the kernel resume a wait, so that Python would not raise
    # KeyboardInterrupt until the query had ended. This restores Python's own setting.
    signal.siginterrupt(signal.SIGINT, True)
    return polars


def register_polars(
    name: str,
    form: PolarsForm,
    cuda: CudaForm | None = None,
    can_fail: Callable[[Call], bool] = always,
    symbol: str = "",
) -> None:
    """Register a function whose type and CPU form are both Polars'."""
    rule = polars_type_rule(name)
    register(ScalarFunction(name, rule, form, cuda=cuda, can_fail=can_fail, symbol=symbol))


def polars_type_rule(name: str) -> TypeRule:
    """Return the type rule that asks Polars what a function's form gives."""

    def rule(arguments: Sequence[Expr], options: Options) -> pa.DataType:
        inputs = [each for each in arguments if not isinstance(each, Literal)]
        names: dict[Expr, str] = {each: str(number) for number, each in enumerate(inputs)}
        schema = {name: polars_dtype(each.type) for each, name in names.items()}
        expr = to_polars(Call(name, tuple(arguments), pa.null(), options), names)
        (dtype,) = polars().LazyFrame(schema=schema).select(expr).collect_schema().dtypes()
        return arrow_type(dtype)

    return rule


def method(path: str, *keywords: str) -> PolarsForm:
    """Make the form that calls a method of the first argument, such as "str.slice".

    The other arguments follow by position, and the call's options under the ``keywords``.
    """

    def form(call: Call, first: Any, *others: Any) -> Any:
        for name in path.split("."):
            first = getattr(first, name)
        return first(*others, **dict(zip(keywords, call.options, strict=True)))

    return form


def sql_form(text: str) -> PolarsForm:
    """Make the form of an operator that Polars has only in SQL, from a text in ``a`` and ``b``."""

    def form(call: Call, a: Any, b: Any) -> Any:
        # Polars cannot replace a column in an expression, but its serialised parts nest.
        pl = polars()
        whole = pl.sql_expr(text).meta.serialize()
        before, rest = whole.split(pl.col("a").meta.serialize())
        between, after = rest.split(pl.col("b").meta.serialize())
        return pl.Expr.deserialize(
            before + a.meta.serialize() + between + b.meta.serialize() + after
        )

    return form


def to_polars(expr: Expr, inputs: Mapping[Expr, str]) -> Any:
    """Make Polars' expression. ``inputs`` names the columns that stand for some of its parts."""
    pl = polars()
    if expr in inputs:
        return pl.col(inputs[expr])
    if isinstance(expr, Literal):
        return _polars_literal(expr.value)
    assert not isinstance(expr, ColumnRef)
    form = lookup(expr.function).polars
    assert form is not None
    return form(expr, *(to_polars(argument, inputs) for argument in expr.arguments))


def _polars_literal(value: pa.Scalar) -> Any:
    """Make what Polars' planner takes for a constant, since it treats some calls of those apart."""
    pl, series = polars(), polars().Series(pa.repeat(value, 1))
    if not value.is_valid:
        return pl.lit(None, series.dtype)
    if isinstance(series.dtype, pl.List):
        return pl.lit(series[0]).implode()
    if series.dtype.is_temporal():  # Python's values have no nanoseconds.
        stored = series.to_physical()
        return pl.lit(stored[0], stored.dtype).cast(series.dtype)
    return pl.lit(series).first() if series.dtype.is_nested() else pl.lit(series[0], series.dtype)


def polars_dtype(type: pa.DataType) -> Any:
    """Return the dtype that Polars gives an Arrow array."""
    return polars().Series(pa.nulls(0, type)).dtype


@lru_cache(1024)
def arrow_type(dtype: Any) -> pa.DataType:
    """Return the type of the Arrow array that Polars makes of a dtype."""
    return polars().Series(dtype=dtype).to_arrow().type
