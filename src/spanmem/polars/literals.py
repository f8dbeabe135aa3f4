"""Reads the literals of Polars' plan."""

import datetime
import re
from collections.abc import Callable
from typing import Any

import polars as pl
import pyarrow as pa
from polars._plr import PySeries

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.query.expr.nodes import Literal

PlanText = Callable[[], str]
"""Gives the text of the whole optimised plan, as ``LazyFrame.explain`` does."""


def translate_literal(viewed: Any, plan_text: PlanText | None) -> Literal:
    """Convert a literal that has one value. Raises `Unsupported` for a Series of any other size."""
    value, dtype = viewed.value, viewed.dtype
    type = dtypes.to_arrow(dtype)
    if isinstance(value, PySeries):
        series = pl.Series._from_pyseries(value)  # noqa: SLF001
        if series.dtype != dtype:  # It holds the items of one list.
            series = series.implode().cast(dtype)
        elif len(series) != 1:
            raise Unsupported(f"a Series of {len(series):,} values in an expression")
        return Literal(series.to_arrow()[0])
    if value is None:
        return Literal(pa.nulls(1, type)[0])
    if dtype.is_integer() or dtype in (pl.String, pl.Boolean, pl.Float64):
        return Literal(pa.scalar(value, type))
    if dtype.is_nested() and any(map(_counts_nanoseconds, dtypes.parts_of(dtype))):
        raise Unsupported(f"a literal of type {dtype}, unless it is given as a Series")
    scalar = pl.Series([value], dtype=dtype).to_arrow()[0]
    if _counts_nanoseconds(dtype) and isinstance(value, datetime.datetime | datetime.time):
        scalar = pa.scalar(scalar.value + _lost_nanoseconds(value, plan_text), type)
    return Literal(scalar)


def _counts_nanoseconds(dtype: Any) -> bool:
    return isinstance(dtype, pl.Time) or getattr(dtype, "time_unit", None) == "ns"


def _lost_nanoseconds(value: datetime.datetime | datetime.time, plan_text: PlanText | None) -> int:
    """Find in the plan's text the three digits that Python's value has no room for.

    Polars' optimiser makes such literals itself, when it compares times of different units.
    """
    second = value.replace(microsecond=0, tzinfo=None)
    printed = re.findall(rf"{second}(?:\.(\d+))?", plan_text() if plan_text else "")
    fractions = {int(digits[:9].ljust(9, "0")) for digits in printed}
    lost = {fraction % 1000 for fraction in fractions if fraction // 1000 == value.microsecond}
    if len(lost) != 1:
        raise Unsupported(f"the literal {value}, whose nanoseconds Polars' plan does not show")
    return lost.pop()
