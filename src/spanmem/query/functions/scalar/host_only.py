"""The functions that have no CUDA form, and so run in Polars on the host.

Each has the name of Polars' method or function, and its options are that one's keywords.
"""

from typing import Any

from spanmem.query.expr.nodes import Call
from spanmem.query.functions.polars_forms import (
    PolarsForm,
    method,
    polars,
    polars_dtype,
    register_polars,
)

_METHODS = (
    "pow",
    "cbrt",
    "exp",
    "log",
    "log1p",
    *("sin", "cos", "tan", "cot", "arcsin", "arccos", "arctan", "degrees", "radians"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    "truncate decimals",
    "round_sig_figs digits",
    "is_close abs_tol rel_tol nans_equal",
    "replace",
    "to_physical",
    *("str.to_uppercase", "str.to_lowercase", "str.to_titlecase", "str.reverse"),
    *("str.strip_chars", "str.strip_chars_start", "str.strip_chars_end"),
    *("str.strip_prefix", "str.strip_suffix"),
    "str.zfill",
    "str.pad_start fill_char",
    "str.pad_end fill_char",
    "str.replace n literal",
    "str.replace_all literal",
    "str.extract group_index",
    "str.extract_all",
    "str.count_matches literal",
    "str.find literal strict",
    "str.contains_any ascii_case_insensitive",
    "str.split inclusive",
    "str.to_decimal scale",
    *("dt.hour", "dt.minute", "dt.second", "dt.millisecond", "dt.microsecond", "dt.nanosecond"),
    *("dt.week", "dt.iso_year", "dt.ordinal_day", "dt.century", "dt.millennium"),
    *("dt.is_leap_year", "dt.days_in_month", "dt.month_start", "dt.month_end", "dt.time"),
    *("dt.truncate", "dt.round"),
    "dt.to_string format",
    "dt.timestamp time_unit",
    "dt.cast_time_unit time_unit",
    "dt.convert_time_zone time_zone",
    *(f"dt.total_{unit} fractional" for unit in ("days", "hours", "minutes", "seconds")),
    *(f"dt.total_{unit}seconds fractional" for unit in ("milli", "micro", "nano")),
    "struct.field name",
    *("list.len", "list.sum", "list.min", "list.max", "list.mean"),
    "list.get null_on_oob",
    "list.contains nulls_equal",
    "list.join ignore_nulls",
)
_FUNCTIONS = (
    "arctan2",
    "min_horizontal",
    "max_horizontal",
    "sum_horizontal ignore_nulls",
    "mean_horizontal ignore_nulls",
    "concat_str separator ignore_nulls",
)
_DURATION_UNITS = (
    "weeks",
    "days",
    "hours",
    "minutes",
    "seconds",
    "milliseconds",
    "microseconds",
    "nanoseconds",
)


def _function(name: str, *keywords: str) -> PolarsForm:
    def form(call: Call, *arguments: Any) -> Any:
        return getattr(polars(), name)(*arguments, **dict(zip(keywords, call.options, strict=True)))

    return form


def _strptime(call: Call, text: Any, ambiguous: Any) -> Any:
    type, format, strict, exact = call.options
    dtype = polars_dtype(type)
    return text.str.strptime(dtype, format, strict=strict, exact=exact, ambiguous=ambiguous)


def _to_integer(call: Call, text: Any, base: Any) -> Any:
    type, strict = call.options
    return text.str.to_integer(base=base, dtype=polars_dtype(type), strict=strict)


def _replace_time_zone(call: Call, times: Any, ambiguous: Any) -> Any:
    zone, non_existent = call.options
    return times.dt.replace_time_zone(zone, ambiguous=ambiguous, non_existent=non_existent)


def _datetime(call: Call, *arguments: Any) -> Any:
    *parts, ambiguous = arguments
    unit, zone = call.options
    return polars().datetime(*parts, time_unit=unit, time_zone=zone, ambiguous=ambiguous)


def _duration(call: Call, *parts: Any) -> Any:
    return polars().duration(
        **dict(zip(_DURATION_UNITS, parts, strict=True)), time_unit=call.options[0]
    )


for _name, *_keywords in map(str.split, _METHODS):
    register_polars(_name, method(_name, *_keywords))
for _name, *_keywords in map(str.split, _FUNCTIONS):
    register_polars(_name, _function(_name, *_keywords))
register_polars("str.strptime", _strptime)
register_polars("str.to_integer", _to_integer)
register_polars("dt.replace_time_zone", _replace_time_zone)
register_polars("datetime", _datetime)
register_polars("duration", _duration)
