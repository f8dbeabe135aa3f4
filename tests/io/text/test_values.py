"""CSV and JSON Lines give each value as it was written, or keep its text, or refuse it."""

import json
import math
import re
import warnings
from datetime import UTC, date, datetime, time
from decimal import Decimal
from random import Random

import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.io.opening import open_csv, open_json
from spanmem.io.text import schema_inference, value_kinds
from spanmem.io.text.conversion import TextConversion, convert
from tests.io.sources import read_all

pytestmark = pytest.mark.filterwarnings("ignore:.*is read as text")

BEYOND_FLOAT = str(2**53 + 1)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def save(text, name="a"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    monkeypatch.setattr(schema_inference, "_MIN_SPLIT_BYTES", 16)
    return save


def as_csv(values):
    return "row,v\n" + "".join(f'1,"{value}"\n' for value in values)


def as_json(values):
    return "".join(f'{{"v": {value}}}\n' for value in values)


def kind_of(text):
    buffer = pa.py_buffer(text.encode())
    return value_kinds.kind_of(buffer.address, buffer.address + buffer.size)


@pytest.mark.parametrize(
    "values",
    [
        [BEYOND_FLOAT, "1.5"],
        [f"-{BEYOND_FLOAT}", "1e3"],
        [BEYOND_FLOAT, "NaN"],
        [str(10**30 + 1), "0.5"],
        ["9" * 39, "1"],
        ["+4917012345678", "4917012345678"],
        ["+3", "1.5"],
        ["-0", "1"],
        ["-007", "1"],
        ["00", "1.5"],
        ["0x1F", "1"],
        ["1e999", "1.5"],
        ["1e-999", "1.5"],
        ["Nan", "Inf"],
        ["NA", "None"],
        ["2024-01-02 03:04:05.123456789", "9999-12-31"],
        ["2024-01-02 03:04:05.1234567891", "2024-01-02"],
        ["2024-01-02 03:04:05", "2024-01-02 03:04:05Z"],
        ["03:04:05.1234567", "03:04:05"],
        ["2023-02-29", "2024-02-29"],
    ],
    ids=" beside ".join,
)
def test_csv_that_no_type_holds_stays_text(ctx, saved, values):
    for column in (values, [values[0]] * 20 + values, [values[1]] * 20 + values):
        assert read_all(ctx, open_csv(saved(as_csv(column))))["v"].to_pylist() == column


@pytest.mark.parametrize("nan", ["NaN", "nan"])
def test_a_column_of_only_nans_is_of_floats(ctx, saved, nan):
    column = read_all(ctx, open_csv(saved(as_csv([nan, nan]))))["v"]
    assert column.type == pa.float64() and all(map(math.isnan, column.to_pylist()))


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([2**63 - 1, -(2**63)], pa.int64()),
        ([2**63, 1], pa.decimal128(38, 0)),
        ([-(2**63) - 1, 10**38 - 1], pa.decimal128(38, 0)),
        ([2**53, -(2**53), 0.5], pa.float64()),
        (["-0", 0.5], pa.float64()),
        (["1.7976931348623157e308", "5e-324", "0e999"], pa.float64()),
    ],
)
def test_numbers_at_the_limits_of_their_types(ctx, saved, values, type):
    number = float if type == pa.float64() else int
    wanted = [repr(number(value)) for value in values]
    nested = as_json(f'[{{"x": {value}}}]' for value in values)
    columns = [
        read_all(ctx, open_csv(saved(as_csv(values))))["v"],
        read_all(ctx, open_json(saved(as_json(values))))["v"],
        read_all(ctx, open_json(saved(nested)))["v"].combine_chunks().flatten().field("x"),
    ]
    for column in columns:
        assert column.type == type
        assert [repr(number(value)) for value in column.to_pylist()] == wanted


def test_json_keeps_the_sign_of_zero(ctx, saved):
    found = read_all(ctx, open_json(saved(as_json(["1", "-0"]))))["v"].to_pylist()
    assert repr(found) == "[1.0, -0.0]"


@pytest.mark.parametrize("nesting", ["{}", "[{}]", '{{"x": [[{{"y": {}}}]]}}'])
@pytest.mark.parametrize(
    ("early", "late"),
    [
        (BEYOND_FLOAT, "1.5"),
        ("1.5", BEYOND_FLOAT),
        (BEYOND_FLOAT, "-0"),
        ("1", "9" * 400),
        ("1", "1e-999"),
    ],
    ids=lambda value: value[:20],
)
def test_json_that_no_type_holds_is_refused(saved, nesting, early, late):
    path = saved(as_json(map(nesting.format, [early] * 20 + [late])))
    with pytest.raises(ValueError, match=r"line 21: column 'v.*' has .*give it a type in schema="):
        open_json(path)


def test_a_given_type_keeps_what_a_float_cannot(ctx, saved):
    values = [BEYOND_FLOAT, "1.5"]
    for open_text, text in [(open_csv, as_csv(values)), (open_json, as_json(values))]:
        for type, number in [(pa.decimal128(38, 1), Decimal), (pa.string(), str)]:
            found = read_all(ctx, open_text(saved(text), schema={"v": type}))
            assert found["v"].to_pylist() == list(map(number, values))


@pytest.mark.parametrize(
    ("type", "fits", "wanted", "changes"),
    [
        (pa.float64(), str(2**60), 2.0**60, BEYOND_FLOAT),
        (pa.float64(), "-Infinity", -math.inf, "1e999"),
        (pa.float64(), "0.0e5", 0.0, "1e-999"),
        (pa.float32(), "16777216", 2.0**24, "16777217"),
        (pa.float32(), "0.5", 0.5, "1e39"),
        (pa.float16(), "2048", 2048.0, "2049"),
        (pa.int8(), "+07", 7, "0xFF"),
        (pa.int8(), "-128", -128, "128"),
        (pa.int64(), "1", 1, "1.5"),
        (pa.uint64(), str(2**64 - 1), 2**64 - 1, "-1"),
        (pa.decimal128(38, 1), "1.5e2", Decimal(150), str(2**128 + 5)),
        (pa.decimal128(38, 1), "1.50", Decimal("1.5"), "1e-50"),
        (pa.decimal128(38, 20), "1", Decimal(1), "9" * 30),
        (pa.decimal64(5, 1), "-1.5", Decimal("-1.5"), "1.55"),
        (pa.decimal256(76, 0), "9" * 76, Decimal("9" * 76), str(2**256 + 5)),
        (pa.date32(), "2024-01-02", date(2024, 1, 2), "2024-01-02 03:04"),
        (pa.time32("s"), "03:04:05", time(3, 4, 5), "03:04:05.5"),
        (pa.timestamp("s"), "2024-01-02", datetime(2024, 1, 2), "2024-01-02 03:04:05.5"),
        (pa.timestamp("s"), "2024-01-02", datetime(2024, 1, 2), "2024-01-02T03:04:05+02:00"),
        (pa.timestamp("ns"), "2024-01-02", datetime(2024, 1, 2), "9999-12-31"),
        (
            pa.timestamp("s", "UTC"),
            "2024-01-02T02:00+02",
            datetime(2024, 1, 2, tzinfo=UTC),
            "2024-01-02T03:04:05",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_given_type_never_changes_a_value(ctx, saved, type, fits, wanted, changes):
    def quoted_json(values):
        return "\n" + as_json(map(json.dumps, values))

    for open_text, as_text in [(open_csv, as_csv), (open_json, quoted_json)]:
        found = read_all(ctx, open_text(saved(as_text([fits])), schema={"v": type}))
        assert found["v"].to_pylist() == [wanted]
        path = saved(as_text([fits, changes]))
        with pytest.raises(ValueError, match=r"line 3: .* in column 'v' is not of type"):
            read_all(ctx, open_text(path, schema={"v": type}))


def test_text_cannot_give_an_ordered_dictionary_its_order(saved):
    ordered = {"v": pa.dictionary(pa.int8(), pa.string(), ordered=True)}
    for open_text, text in [(open_csv, as_csv(["low"])), (open_json, as_json(['"low"']))]:
        with pytest.raises(TypeError, match="'v' cannot be read as an ordered dictionary"):
            open_text(saved(text), schema=ordered)


@pytest.mark.parametrize(
    ("separator", "price", "qty", "wanted"),
    [
        (";", "1.234,50", "1.200", [3, 1200]),
        (";", "1 234,50", "1 200", [3, 1200]),
        (",", '"1,234.50"', '"1,200"', [3, 1200]),
        (";", "20,25", "1,200", [3.0, 1.2]),
        (",", "20", "1.200", [3.0, 1.2]),
        ("\t", "20.25", "1.200", [3.0, 1.2]),
        (";", "20,25", "1.200", None),
        (";", "1.1", "1.200", None),
        (";", "20", "1.200", None),
        (";", "20", "1,200", None),
        (";", "1.234,50", "123 456", None),
        ("\t", "20", "1.200", None),
        ("\t", "20,25", "1.200", None),
        (",", '"20,25"', "1.200", None),
        (",", "20", '"1,200"', None),
    ],
)
def test_one_reading_of_a_mark_holds_wherever_the_evidence_lies(
    ctx, saved, separator, price, qty, wanted
):
    def table(*rows):
        return "".join(separator.join(row) + "\n" for row in [("price", "qty"), *rows])

    evidence, doubtful, filler = (price, "3"), ("5", qty), [("5", "3")] * 20
    layouts = [
        [table(evidence, doubtful)],
        [table(doubtful, *filler, evidence)],
        [table(doubtful), table(evidence)],
    ]
    for texts in layouts:
        paths = [saved(text, f"{number}.csv") for number, text in enumerate(texts)]
        for options in [{}, {"columns": ["qty"]}, {"schema": {"price": pa.string()}}]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = set(read_all(ctx, open_csv(paths, **options))["qty"].to_pylist())
            assert set(map(repr, found)) == set(map(repr, wanted or ["3", qty.strip('"')]))
            assert wanted or any(re.search("'qty' .*decimal=", str(w.message)) for w in caught)
        if wanted:
            found = read_all(ctx, open_csv(paths, ["qty"], {"qty": pa.float64()}))
            assert set(found["qty"].to_pylist()) == set(wanted)
        else:
            with pytest.raises(ValueError, match=r"in column 'qty' has two readings.*decimal="):
                open_csv(paths, ["qty"], {"qty": pa.float64()})


def test_fractions_between_semicolons_are_read_where_the_file_shows_its_mark(ctx, saved):
    found = read_all(ctx, open_csv(saved("a;b\n20.25;1.200\n3;4.125\n")))
    assert found.to_pydict() == {"a": [20.25, 3.0], "b": [1.2, 4.125]}


def test_a_file_with_both_notations_never_has_two_readings(ctx, saved):
    found = read_all(ctx, open_csv(saved("a;b;c\n1.5;1.234,5;3\n1.200;1.200;1.200\n")))
    assert found.to_pylist()[1] == {"a": 1.2, "b": "1.200", "c": "1.200"}


def test_evidence_on_one_rank_holds_on_all(session, saved):
    def job(ctx, prices, ids):
        with pytest.raises(ValueError, match=r"line 20,001: column 'v' has both fractions and"):
            sm.read_json(ids)
        return sm.read_csv(prices).collect().to_pydict()

    prices = saved("price;qty\n" + "20;1.200\n" * 20_000 + "1.234,50;3\n", "prices.csv")
    ids = saved(as_json([BEYOND_FLOAT] * 20_000 + ["1.5"]), "ids.jsonl")
    wanted = {"price": [20.0] * 20_000 + [1234.5], "qty": [1200] * 20_000 + [3]}
    assert all(found == wanted for found in session.run(job, prices, ids))


def test_a_date_format_holds_for_a_whole_column(ctx, saved):
    path = saved("swapped,iso\n" + "2024-01-02,2024-01-02\n" * 20 + "2024-13-02,2024-01-13\n")
    for schema in (None, dict.fromkeys(["swapped", "iso"], pa.date32())):
        found = read_all(ctx, open_csv(path, schema=schema, date_format="%Y-%d-%m"))
        assert found.to_pylist()[0] == {"swapped": date(2024, 2, 1), "iso": date(2024, 1, 2)}


def mutations(seeds, alphabet, count):
    random = Random(0)
    for _ in range(count):
        text = random.choice(seeds)
        for _ in range(random.randrange(3)):
            at = random.randrange(len(text) + 1)
            text = text[:at] + random.choice(["", *alphabet]) + text[at + random.randrange(2) :]
        yield text


def test_numbers_are_told_apart_as_python_does():
    seeds = ["0", "-0", "12", "1.5", ".5e-3", "1.234e5", "1.7976931348623157e308", "2.5e-324"]
    seeds += [str(2**53), str(2**63), str(-(2**63)), "9" * 38]
    for text in mutations(seeds, "0123456789.e-+", 5000):
        kind = kind_of(text)
        try:
            number = float(text)
        except ValueError:
            assert not kind & value_kinds.NUMBER or kind & value_kinds.THOUSANDS, text
            continue
        if re.match(r"[-+]?0\d|\+\d+$", text):
            wanted = value_kinds.CODE
        elif text == "-0":
            wanted = value_kinds.MINUS_ZERO
        elif re.fullmatch(r"-?\d+", text):
            limits = {
                value_kinds.WHOLE: abs(int(text)) <= 2**53,
                value_kinds.WHOLE_INT64: -(2**63) <= int(text) < 2**63,
                value_kinds.WHOLE_DECIMAL: abs(int(text)) < 10**38,
                value_kinds.OUT_OF_RANGE: True,
            }
            wanted = next(kind for kind, is_within in limits.items() if is_within)
        elif math.isinf(number) or (number == 0 and re.match("[^e]*[1-9]", text)):
            wanted = value_kinds.OUT_OF_RANGE
        else:
            wanted = value_kinds.FRACTION | value_kinds.AMBIGUOUS
        assert kind & wanted, text


def test_dates_and_times_that_get_a_type_have_the_value_that_python_reads():
    seeds = ["2024-02-29", "1900-02-28 23:59", "2024-12-31T23:59:59.123456+05:30", "23:59:59.5"]
    seeds += ["2024-01-02T03:04:05Z", "2024-01-02 03:04-0800", "2261-04-30 03:04:05.123+01"]
    typed = 0
    for text in mutations(seeds, "0123456789.:-+TZ ", 3000):
        kind = kind_of(text)
        type = value_kinds.temporal_type(kind)
        if type is None or kind & value_kinds.NANOSECONDS:
            continue
        python = {pa.date32(): date, pa.time64("us"): time}.get(type, datetime)
        found = convert(pa.array([text]), TextConversion(type, trim=True))
        assert found.equals(pa.array([python.fromisoformat(text.strip())], type)), text
        typed += 1
    assert typed > 1000
