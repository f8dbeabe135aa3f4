"""Reads the literals of Polars' plan."""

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

_TIME_WITH_NANOSECONDS = re.compile(r":\d\d\.\d{7}")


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
    _check_nanoseconds(dtype, plan_text)
    if dtype.is_integer() or dtype in (pl.String, pl.Boolean, pl.Float64):
        return Literal(pa.scalar(value, type))
    return Literal(pl.Series([value], dtype=dtype).to_arrow()[0])


def _check_nanoseconds(dtype: Any, plan_text: PlanText | None) -> None:
    """Refuse a literal that may have lost its nanoseconds on the way to a Python value.

    The plan's text has them, but not for all the items of a list.
    """
    in_nanoseconds = (pl.Time, pl.Datetime, pl.Duration)
    for part in dtypes.parts_of(dtype):
        if not isinstance(part, in_nanoseconds) or getattr(part, "time_unit", "ns") != "ns":
            continue
        if part is not dtype:
            raise Unsupported(f"a literal of type {dtype}, unless it is given as a Series")
        is_exact = isinstance(part, pl.Duration)  # It comes as an integer.
        if not is_exact and (plan_text is None or _TIME_WITH_NANOSECONDS.search(plan_text())):
            raise Unsupported(f"a literal of type {dtype} that may have nanoseconds")
