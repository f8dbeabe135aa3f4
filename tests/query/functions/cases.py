"""A frame with the awkward values of each type, and expressions over it."""

import datetime
import functools
import itertools
import math
import operator
import random
from decimal import Decimal

import polars as pl
from polars import col

ROWS = 240
INTEGERS = {
    "i8": pl.Int8,
    "u8": pl.UInt8,
    "i16": pl.Int16,
    "i32": pl.Int32,
    "u32": pl.UInt32,
    "i64": pl.Int64,
    "u64": pl.UInt64,
}
FLOATS = {"f32": pl.Float32, "f64": pl.Float64}
DECIMALS = {
    "price": pl.Decimal(15, 2),
    "rate": pl.Decimal(6, 5),
    "whole": pl.Decimal(18, 0),
    "wide": pl.Decimal(38, 4),
    "fine": pl.Decimal(38, 24),
}
TIMES = {
    "date": pl.Date,
    "ms": pl.Datetime("ms"),
    "ns": pl.Datetime("ns"),
    "utc": pl.Datetime("us", "UTC"),
    "paris": pl.Datetime("us", "Europe/Paris"),
    "span_ms": pl.Duration("ms"),
    "span_us": pl.Duration("us"),
    "span_ns": pl.Duration("ns"),
    "time": pl.Time,
}
NUMBERS = INTEGERS | FLOATS | DECIMALS
TYPES = NUMBERS | TIMES | {"flag": pl.Boolean, "text": pl.String, "blob": pl.Binary}
"""Each type has a column of this name, another with the suffix 2, and one with 3 and no nulls."""

_PIECES = ["a", "b", "ab", "aab", "é", "日本", "🙂", ".", "%", "\n", " ", "\0", "special", "\\"]
_SPECIAL_FLOATS = [0.0, -0.0, math.nan, math.inf, -math.inf, 0.5, -2.5, 2.0**63, 2.0**31, 5e-324]


def _integer(rng, least, greatest, extremes):
    choices = [rng.randint(-3, 3), rng.randint(-60, 60), rng.randint(-99, 99) * 25]
    if extremes:
        large = rng.getrandbits(rng.randint(1, greatest.bit_length()))
        choices += [large, -large, rng.choice([least, greatest])]
    return min(max(rng.choice(choices), least), greatest)


def _series(rng, dtype, extremes):
    def of(make, dtype):
        return pl.Series([make() for _ in range(ROWS)], dtype=dtype)

    def integers(least, greatest, dtype):
        return of(lambda: _integer(rng, least, greatest, extremes), dtype)

    if dtype.is_integer():
        return integers(*pl.select(a=dtype.min(), b=dtype.max()).row(0), dtype)
    if dtype.is_float():

        def number():
            choices = [rng.randint(-99, 99) / 8, rng.randint(-99, 99) * 1.0, rng.uniform(-999, 999)]
            large = rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30)
            return rng.choice(choices + [large, rng.choice(_SPECIAL_FLOATS)] * extremes)

        return of(number, dtype)
    if dtype.is_decimal():
        limit = 10**dtype.precision - 1
        return of(
            lambda: Decimal(f"{_integer(rng, -limit, limit, extremes)}e-{dtype.scale}"), dtype
        )
    if dtype == pl.Boolean:
        return of(lambda: rng.random() < 0.5, dtype)
    if dtype == pl.Time:
        return integers(0, 86_400 * 10**9 - 1, pl.Int64).cast(dtype)
    if dtype == pl.Date:
        return integers(-(2**31), 2**31 - 1, pl.Int32).cast(dtype)
    if dtype.is_temporal():
        return integers(-(2**63), 2**63 - 1, pl.Int64).cast(dtype)
    lengths = [0, 1, 1, 2, 3, 5, 20]
    return of(lambda: "".join(rng.choices(_PIECES, k=rng.choice(lengths))), pl.String).cast(dtype)


@functools.cache
def frame(extremes, seed=0):
    """Return three columns of each type, with its extreme values or with small ones only."""
    rng = random.Random(seed)
    columns = {}
    for (name, dtype), suffix in itertools.product(TYPES.items(), ["", "2", "3"]):
        nulls = [] if suffix == "3" else sorted(rng.sample(range(ROWS), ROWS // 8))
        keep = pl.Series([row not in nulls for row in range(ROWS)])
        columns[name + suffix] = pl.select(pl.when(keep).then(_series(rng, dtype, extremes)))[:, 0]
    return pl.DataFrame(columns)


def _sql(template):
    return lambda a, b: pl.sql_expr(
        template.format(f'"{a.meta.output_name()}"', f'"{b.meta.output_name()}"')
    )


def _pairs(*families):
    """Yield columns of each type with another of the same, and with the next of its family."""
    for family in families:
        names = list(family)
        for name, following in zip(names, names[1:] + names[:1], strict=True):
            yield col(name), col(name + "2")
            yield col(name + "3"), col(following)


_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_ARITHMETIC += (operator.floordiv, operator.mod)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def arithmetic():
    in_sql = map(_sql, ["{} * {}", "{} / {}", "{} % {}", "div({}, {})"])
    mixed = [(col("price"), col("i32")), (col("u8"), col("wide")), (col("price"), col("f64"))]
    for apply in (*_ARITHMETIC, *in_sql):
        yield from itertools.starmap(apply, [*_pairs(INTEGERS, FLOATS, DECIMALS), *mixed])
    for apply, name in itertools.product(_ARITHMETIC, ["i32", "f32", "f64", "price"]):
        yield from (apply(col(name), 49), apply(7, col(name)), apply(col(name), 0))
        yield apply(0, col(name))
    for column in map(col, [*NUMBERS, "span_ms"]):
        yield from (-column, column.abs(), column.sign())
    yield from (col(name).sqrt() for name in ("i32", *FLOATS))
    yield col("f64") * col("f642") + col("f643")
    yield col("f64") - col("f642") * col("f643")
    yield pl.sql_expr("price * (1 - price2) * (1 + price3)")


def rounding():
    for column in map(col, ["i8", *FLOATS, *DECIMALS]):
        yield from (column.floor(), column.ceil())
        for digits, mode in itertools.product([0, 1, 3], ["half_to_even", "half_away_from_zero"]):
            yield column.round(digits, mode)


def comparisons():
    others = ["flag"], ["text"], ["blob"]
    for index, (a, b) in enumerate(_pairs(INTEGERS, FLOATS, DECIMALS, TIMES, *others)):
        is_total = a.meta.output_name() in ("f64", "text", "price3")
        applied = _COMPARISONS if is_total else _COMPARISONS[index % 3 :: 3]
        yield from (apply(a, b) for apply in applied)
        yield a.eq_missing(b) if index % 4 else a.ne_missing(b)
    for name, closed in zip(TYPES, itertools.cycle(["both", "left", "right", "none"])):
        yield col(name).is_between(name + "2", name + "3", closed)
        for count, nulls_equal in ((0, False), (5, False), (100, True)):
            values = frame(extremes=True)[name].head(count).implode()
            yield col(name).is_in(values, nulls_equal=nulls_equal)
    constants = {
        "i8": 3,
        "u64": 2**64 - 1,
        "f64": math.nan,
        "price": Decimal("0.255"),
        "whole": 25,
        "wide": Decimal("1e30"),
        "date": datetime.date(1970, 1, 2),
        "ms": datetime.datetime(1970, 1, 1),
        "text": "ab",
    }
    for (name, value), apply in itertools.product(constants.items(), _COMPARISONS):
        yield from (apply(col(name), value), apply(pl.lit(value), col(name + "3")))
    yield col("f64").is_in([0.0, math.nan, None])
    yield col("price").is_in([Decimal("0.25"), Decimal("0.01")])


def logic():
    for a, b in _pairs(["flag"], ["i8", "u8"], ["u64"]):
        yield from (a & b, a | b, a ^ b, ~a)
    yield from (col("flag") & None, col("flag") | None, pl.any_horizontal("flag", "flag2", "i8"))
    for column in map(col, ["i8", "f32", "f64", "f643"]):
        yield from (column.is_nan(), column.is_not_nan(), column.is_finite(), column.is_infinite())
    for name in ["i8", "f64", "wide", "date", "flag", "text"]:
        a, b, c = col(name), col(name + "2"), col(name + "3")
        yield from (a.is_null(), c.is_not_null(), a.fill_null(b), pl.coalesce(a, b, c))
        yield from (pl.when("flag").then(a).otherwise(c), pl.when("flag3").then(c))
        yield from (a.clip(b, c), a.clip(upper_bound=b), a.clip(b))
    yield pl.when(col("i32").is_between(-128, 127)).then(col("i32").cast(pl.Int8))
    yield pl.sql_expr("case when price = 0 then 0 else price2 / price end")
    yield pl.when(col("i32").is_in([1, 2])).then((col("i32") + 1).cast(pl.Int8).is_in([2]))
    yield pl.when(col("i32") == 1).then(col("i32").cast(pl.Int8).cast(pl.Date) < datetime.date.max)
    yield pl.sql_expr("case when price <> 0 then 1.5 / price end")
    yield pl.sql_expr("case when flag then price2 / price end")


def casts():
    modes = [{"strict": True}, {"strict": False}, {"wrap_numerical": True}]
    numbers = NUMBERS | {"flag": pl.Boolean}
    times = TIMES | {"i32": pl.Int32, "i64": pl.Int64}
    for family in (numbers, times):
        for row, name in enumerate(family):
            for column, dtype in enumerate(family.values()):
                yield col(name).cast(dtype, **modes[(row + column) % 3])


def times():
    for a, b in itertools.product(TIMES, repeat=2):
        yield from (col(a) + col(b + "2"), col(a) - col(b + "2"))
    yield from (col("span_ms") * col("i32"), 3 * col("span_us"))
    for name in ("date", "ms", "ns", "utc"):
        parts = ("year", "quarter", "month", "day", "weekday", "date")
        yield from (getattr(col(name).dt, part)() for part in parts)
    yield from (col("date").dt.offset_by(days) for days in ("-90d", "0d", "400d"))


def text():
    strings = col("text").str
    for part in (col("text2"), "", "a", "ab", "aab", "é日", "aspecial", "a.", "\0"):
        yield from (strings.starts_with(part), strings.ends_with(part))
        yield strings.contains(part, literal=True)
    rng = random.Random(0)
    for _ in range(60):
        like = "".join(rng.choices(["%", "%", "_", "a", "b", "é", ".", "ab"], k=rng.randint(0, 5)))
        yield pl.sql_expr(f"text like '{like}'")
    yield from map(strings.contains, ["^a", "b$", r"\.", "^$", "(?s)a.b", r"\\$", "(?s)^.*$"])
    yield from (strings.len_bytes(), strings.len_chars())
    for count in (col("i8"), col("i64"), 0, 2, -2):
        yield from (strings.head(count), strings.tail(count), strings.slice(count))
        yield from (strings.slice(count, 3), strings.slice(col("i82"), count))


def with_other_types(frame):
    """Add the columns that only `on_host` reads."""
    letters = col("i8").mod(3).replace_strict({0: "z", 1: "a", 2: "m"})
    return frame.with_columns(
        category=letters.cast(pl.Categorical),
        level=letters.cast(pl.Enum(["z", "m", "a"])),
        letter=letters,
        items=pl.when("flag").then(pl.concat_list("i32", "i322")),
        record=pl.struct("i8", "text"),
        digits=col("i16").cast(pl.String),
        day=col("date").dt.to_string("%d/%m/%Y"),
    )


def on_host():
    """Yield a call of each function that has no CUDA form."""
    number, strings, instants = col("f64"), col("text").str, col("paris").dt
    plain = "cbrt exp log log10 log1p sin cos tan cot arcsin arccos arctan degrees radians"
    for name in f"{plain} sinh cosh tanh arcsinh arccosh arctanh".split():
        yield getattr(number, name)()
    yield from (number**2, number.truncate(1), number.round_sig_figs(2), pl.arctan2("f64", "f642"))
    yield number.is_close(col("f642"), abs_tol=5, rel_tol=0.5, nans_equal=True)
    yield from (col("i8").replace([1, 2], [7, 8]), col("date").to_physical())
    yield from (col("i8").truncdiv(col("i82")), number.clip(-1, 1), col("i8") == pl.lit(None))
    yield from (pl.min_horizontal("i8", "i32"), pl.max_horizontal("f32", "f64", 3))
    yield from (pl.sum_horizontal("i8", "i82", ignore_nulls=each) for each in (True, False))
    yield pl.mean_horizontal("i8", "f64")

    for name in ["to_uppercase", "to_lowercase", "to_titlecase", "reverse", "strip_chars"]:
        yield getattr(strings, name)()
    for name in [
        "strip_chars_start",
        "strip_chars_end",
        "strip_prefix",
        "strip_suffix",
        "extract_all",
    ]:
        yield getattr(strings, name)("a")
    yield from (strings.zfill(5), strings.pad_start(4, "é"), strings.pad_end(4))
    yield from (strings.replace("a+", "<$0>"), strings.replace(".", "x", literal=True, n=2))
    yield from (strings.replace_all("a.", "x"), strings.replace_all(".", "", literal=True))
    yield from (strings.extract("(a)(b)", 2), strings.count_matches(".", literal=True))
    yield from (strings.find("b+"), strings.contains_any(["A", "é"], ascii_case_insensitive=True))
    yield from (strings.split("a", inclusive=True), col("text") + col("text2"))
    yield from map(strings.contains, ["a|b", "a.b", "(?i)A", "(?s)a.*?b", "(?s)a.+b", r"\d", "a$b"])
    yield from (strings.contains("(", strict=False), strings.contains("("))
    yield pl.concat_str("text", "i8", separator=", ", ignore_nulls=True)
    yield from (col("digits").str.to_integer(dtype=pl.Int8, strict=each) for each in (True, False))
    yield from (col("digits").str.to_decimal(scale=2), col("digits").cast(pl.Int32))
    yield from (col("day").str.to_date("%d/%m/%Y"), strings.to_date("%Y", strict=False))
    yield col("day").str.to_datetime("%d/%m/%Y", time_unit="ms", time_zone="Asia/Tokyo")
    yield from (col("price").cast(pl.String), col("text").cast(pl.Binary), strings.to_date("%Y"))

    parts = "year hour minute second millisecond microsecond nanosecond week iso_year ordinal_day"
    for name in f"{parts} century millennium is_leap_year days_in_month time date".split():
        yield getattr(instants, name)()
    yield from (instants.month_start(), instants.month_end(), instants.offset_by("1mo"))
    yield from (instants.truncate("1d"), instants.round("1h"), instants.to_string("%F %H"))
    yield from (
        instants.epoch("s"),
        instants.cast_time_unit("ms"),
        instants.replace_time_zone(None),
    )
    yield instants.convert_time_zone("Asia/Tokyo")
    for unit in [
        "days",
        "hours",
        "minutes",
        "seconds",
        "milliseconds",
        "microseconds",
        "nanoseconds",
    ]:
        yield getattr(col("span_ms").dt, f"total_{unit}")(fractional=unit == "hours")
    yield from (pl.date(col("i16"), 2, 28), pl.duration(days="i8", nanoseconds="i16"))
    yield from (col("span_ms") / 7, col("span_ms") / col("span_us"))
    yield col("ns") > datetime.datetime(1970, 1, 1)
    yield col("time") < datetime.time(0, 0, 0, 1)

    items = col("items").list
    yield from (items.len(), items.sum(), items.min(), items.max(), items.mean(), items.get(1))
    yield from (items.get(2, null_on_oob=True), items.get(2), items.contains(1))
    yield from (col("i32").is_in(col("items")), strings.split("a").list.join("-"))
    yield from (col("record").struct.field("text"), col("items").is_null())
    yield pl.when("flag2").then("record")
    for name in ("category", "level"):
        yield from (col(name) < "m", col(name) == "a", col(name).is_in(["a", "z"]))
        yield from (col(name).cast(pl.String), col(name).is_null())
        yield col(name).is_between(pl.lit("m"), pl.lit("z"))
        yield pl.when("flag").then(name).otherwise(pl.lit("a")) > "m"
    yield from (col("letter").cast(pl.Categorical), col("category").fill_null("m"))
    yield col("level").fill_null("m") < "a"
    yield col("letter").cast(pl.Enum(["m", "z"]), strict=False) < "z"


def nested(count=150, seed=0):
    """Yield random trees of the functions above."""
    rng = random.Random(seed)

    def number(names, depth):
        if depth == 0:
            return col(rng.choice(names) + rng.choice(["", "2", "3"]))
        a, b = number(names, depth - 1), number(names, rng.randrange(depth))
        return rng.choice(
            [
                lambda: rng.choice(_ARITHMETIC)(a, b),
                lambda: rng.choice(_ARITHMETIC[:3])(a, b),
                lambda: rng.choice(_ARITHMETIC)(a, rng.choice([1, 3, 10])),
                lambda: pl.when(condition(depth - 1)).then(a).otherwise(b),
                lambda: a.fill_null(b),
                lambda: a.abs().round(1),
                lambda: a.cast(rng.choice(list(NUMBERS.values())), strict=False),
            ]
        )()

    def condition(depth):
        names = rng.choice(
            [["i8", "i32", "u32", "i64"], [*FLOATS], ["price", "rate", "wide", "i16"]]
        )
        if depth == 0:
            return rng.choice([col("flag"), col("text").str.slice(1, 2) > "a", col("i8").is_null()])
        if rng.random() < 0.5:
            return rng.choice(_COMPARISONS)(number(names, depth - 1), number(names, depth - 1))
        return rng.choice([operator.and_, operator.or_])(
            condition(depth - 1), ~condition(depth - 1)
        )

    for _ in range(count):
        names = rng.choice([[*INTEGERS][:-1], [*FLOATS, "i16"], ["price", "rate", "wide", "i32"]])
        yield number(names, 3) if rng.random() < 0.7 else condition(3)


FAMILIES = (arithmetic, rounding, comparisons, logic, casts, times, text, nested)
