"""Says which of our scalar functions each of Polars' operators and functions is.

A key is the name that Polars' plan prints. The plan lists a function's options in the order in
which ours takes them, but for the few that expressions.py converts.
"""

import re

OPERATORS = {
    "Operator.Eq": "equal",
    "Operator.NotEq": "not_equal",
    "Operator.Lt": "less",
    "Operator.LtEq": "less_equal",
    "Operator.Gt": "greater",
    "Operator.GtEq": "greater_equal",
    "Operator.EqValidity": "equal_missing",
    "Operator.Plus": "add",
    "Operator.Minus": "subtract",
    "Operator.Multiply": "multiply",
    "Operator.TrueDivide": "divide",
    "Operator.FloorDivide": "floor_divide",
    "Operator.TruncDivide": "trunc_divide",
    "Operator.Modulus": "modulo",
    "Operator.And": "bit_and",
    "Operator.Or": "bit_or",
    "Operator.Xor": "xor",
}


def _in_snake_case(family: str, prefix: str, names: str) -> dict[str, str]:
    return {
        f"{family}.{name}": prefix + re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
        for name in names.split()
    }


_SAME_NAMES = """
    negate abs sign sqrt cbrt pow exp log log1p round floor ceil truncate round_sig_figs
    sin cos tan cot sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh degrees radians
    fill_null coalesce clip replace to_physical
    min_horizontal max_horizontal sum_horizontal mean_horizontal
"""
_BOOLEAN = "IsNull IsNotNull IsNan IsNotNan IsFinite IsInfinite IsClose"
_STRING = """
    StartsWith EndsWith LenBytes LenChars Slice Head Tail Reverse
    StripChars StripCharsStart StripCharsEnd StripPrefix StripSuffix PadStart PadEnd
    Extract ExtractAll CountMatches Find ContainsAny Split ToDecimal
"""
_TEMPORAL = """
    Year Quarter Month Day Date Time Week IsoYear OrdinalDay Century Millennium
    Hour Minute Second Millisecond Microsecond Nanosecond
    IsLeapYear DaysInMonth MonthStart MonthEnd Truncate Round OffsetBy ToString
    CastTimeUnit ConvertTimeZone ReplaceTimeZone
    TotalDays TotalHours TotalMinutes TotalSeconds
    TotalMilliseconds TotalMicroseconds TotalNanoseconds
"""

FUNCTIONS = {
    **{name: name for name in _SAME_NAMES.split()},
    "atan2": "arctan2",
    **_in_snake_case("BooleanFunction", "", _BOOLEAN),
    **_in_snake_case("StringFunction", "str.", _STRING),
    **_in_snake_case("TemporalFunction", "dt.", _TEMPORAL),
    **_in_snake_case("ListFunction", "list.", "Sum Min Max Mean Get Contains Join"),
    "trunc_rem": "remainder",
    "trunc_int_div": "integer_divide",
    "StringFunction.Uppercase": "str.to_uppercase",
    "StringFunction.Lowercase": "str.to_lowercase",
    "StringFunction.Titlecase": "str.to_titlecase",
    "StringFunction.ZFill": "str.zfill",
    "StringFunction.ConcatHorizontal": "concat_str",
    "TemporalFunction.WeekDay": "dt.weekday",
    "TemporalFunction.TimeStamp": "dt.timestamp",
    "TemporalFunction.DatetimeFunction": "datetime",
    "TemporalFunction.Duration": "duration",
    "StructFunction.FieldByName": "struct.field",
    "ListFunction.Length": "list.len",
}
