import datetime
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars import col

import spanmem as sm
from spanmem.query.codegen.expressions import has_cuda_form
from spanmem.query.expr.nodes import ColumnRef, Literal
from spanmem.query.functions import evaluation
from spanmem.query.functions.evaluation import can_fail, evaluate, runs_on_host
from spanmem.query.functions.registry import call
from spanmem.table import coded_text
from spanmem.table.flat_column import FlatColumn
from spanmem.table.record_batch import RecordBatch
from tests.query.functions import cases
from tests.query.functions.host_compiler import Program
from tests.query.functions.reference import batch_of, by_evaluate, by_polars, stored, translated

ENTRIES = ["1", "22", "7", "unused"]


def coded(ctx, codes):
    """Return a frame of text and numbers, and a batch of it in which the text is coded."""
    runtime = ctx.runtime
    texts = pl.Series([None if code is None else ENTRIES[code] for code in codes], dtype=pl.String)
    frame = pl.DataFrame({"text": texts, "number": range(len(codes))})
    values = FlatColumn.from_array(runtime, np.array([c or 0 for c in codes], "u1"), pa.uint8())
    if None in codes:
        valid = FlatColumn.from_array(runtime, texts.is_not_null().to_numpy(), pa.bool_())
        values = values.with_mask(valid.data)
    entries = pa.array(ENTRIES, pa.large_binary())
    text = coded_text.from_codes(runtime, pa.large_string(), values, entries)
    numbers = batch_of(ctx, frame.select("number").to_arrow())
    return frame, RecordBatch.from_columns(runtime, len(codes), [text, numbers])


@pytest.fixture
def rows_in_polars(monkeypatch):
    """The number of rows that Polars gave, each time that it ran."""
    counts, selected = [], evaluation._selected

    def counting(*arguments):
        values = selected(*arguments)
        counts.append(len(values))
        return values

    monkeypatch.setattr(evaluation, "_selected", counting)
    return counts


@pytest.mark.parametrize("codes", [[0, 2, 1, 1], [2, None, 0, None]], ids=["full", "nulls"])
@pytest.mark.parametrize(
    "expr",
    [
        col("text").is_in(["22", "7"]),
        col("text").fill_null("none").str.to_uppercase(),
        col("text").is_null() | (col("text") > "2"),
        col("text").str.split("2"),
        col("text").cast(pl.Categorical),
        (col("text").cast(pl.Enum(ENTRIES[::-1])) < "22") == (col("number") > 0),
        pl.when(col("number") > 0).then(col("text").cast(pl.Enum(ENTRIES[::-1]))) < "22",
        col("text").cast(pl.Int32) + col("number"),  # The unused entry is no number.
        pl.when(col("text") == "7").then("number").otherwise(-1),
    ],
    ids=str,
)
def test_coded_text_gives_what_plain_text_does(ctx, codes, expr):
    frame, batch = coded(ctx, codes)
    result = by_evaluate(translated(frame, expr), frame.to_arrow().schema, batch)
    assert result.to_list() == by_polars(frame, expr).to_list()


def test_a_dictionary_is_computed_on_once_for_all_its_batches(ctx, rows_in_polars):
    frame, batch = coded(ctx, [0, 1, 2] * 100)
    expr = translated(frame, col("text").str.contains("2+"))
    for start in (0, 100, 200):
        evaluate([expr], frame.to_arrow().schema, batch.slice(start, 100))
    assert rows_in_polars == [len(ENTRIES) + 1]


def test_a_plain_column_passes_as_it_is(ctx):
    frame, batch = coded(ctx, [0, 1])
    exprs = [translated(frame, col("number") + 1), ColumnRef("text", pa.large_string())]
    result = evaluate(exprs, frame.to_arrow().schema, batch)
    assert result.is_coded(1)
    assert result.codes(1).data == batch.codes(0).data


def test_decimals_that_fit_a_word_stay_out_of_polars_on_a_cpu(rows_in_polars):
    frame = cases.frame(extremes=False)
    expr = pl.sql_expr("price * (1 - price2) * (1 + rate) > wide")
    with sm.init(device="cpu") as ctx:
        table = frame.to_arrow()
        result = by_evaluate(translated(frame, expr), table.schema, batch_of(ctx, table))
    assert stored(result) == stored(by_polars(frame, expr))
    assert not rows_in_polars


def test_polars_gets_a_large_batch_in_slices(tight, rows_in_polars):
    frame = pl.DataFrame({"x": np.arange(600_000)})
    table, expr = frame.to_arrow(), col("x").is_in([5, 599_999])
    result = by_evaluate(translated(frame, expr), table.schema, batch_of(tight, table))
    assert result.arg_true().to_list() == [5, 599_999]
    assert max(rows_in_polars) * 8 <= 1.5 * tight.runtime.batch_bytes


def test_constants_fill_every_row(ctx):
    table = pa.table({"x": [1, 2, 3]})
    two, text = Literal(pa.scalar(2)), Literal(pa.scalar("a", pa.large_string()))
    exprs = [(two, 2), (call("add", two, two), 4), (call("less", two, two), False)]
    for expr, value in [*exprs, (call("str.to_uppercase", text), "A")]:
        assert by_evaluate(expr, table.schema, batch_of(ctx, table)).to_list() == [value] * 3


@pytest.mark.parametrize("name", ["*", "^a.*$", "", "#1", "result"])
def test_a_name_is_never_read_as_a_pattern(ctx, name):
    table = pa.table({name: [1, 2], "^$": [10, 20]})
    expr = call("add", ColumnRef(name, pa.int64()), ColumnRef("^$", pa.int64()))
    assert by_evaluate(expr, table.schema, batch_of(ctx, table)).to_list() == [11, 22]


def test_polars_error_names_the_users_column(ctx):
    frame = pl.DataFrame({"amount": [1, 1000]})
    table, expr = frame.to_arrow(), translated(frame, col("amount").cast(pl.Int8))
    with pytest.raises(pl.exceptions.InvalidOperationError, match="in column 'amount'"):
        by_evaluate(expr, table.schema, batch_of(ctx, table))


def test_threads_evaluate_at_the_same_time(ctx):
    frame, batch = coded(ctx, [0, 1, 2, None] * 50)
    exprs = [col("text").str.len_chars() * n + col("number") for n in range(40)]
    ours, schema = [translated(frame, expr) for expr in exprs], frame.to_arrow().schema

    def run(expr):
        ctx.runtime.activate()
        return by_evaluate(expr, schema, batch).to_list()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, ours)) == [by_polars(frame, expr).to_list() for expr in exprs]


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        (pa.scalar(-100, pa.int16()), [-100, None, 155]),
        (pa.scalar(2**64 - 256, pa.uint64()), [2**64 - 256, None, 2**64 - 1]),
        (pa.scalar(Decimal("-1.00"), pa.decimal128(15, 2)), [-100, None, 155]),
        (pa.scalar(datetime.date(1970, 1, 11)), [10, None, 265]),
        (pa.scalar(-(2**63), pa.timestamp("ns")), [-(2**63), None, 255 - 2**63]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_unpack_adds_offsets_to_a_base(ctx, base, expected):
    table = pa.table({"x": pa.array([0, None, 255], pa.uint8())})
    expr = call("unpack", ColumnRef("x", pa.uint8()), Literal(base))
    assert has_cuda_form(expr) and not runs_on_host(expr) and not can_fail(expr)
    assert stored(by_evaluate(expr, table.schema, batch_of(ctx, table))) == expected


def test_comparisons_and_logic_need_no_polars():
    program = """
import sys
sys.modules["polars"] = None
import pyarrow as pa, spanmem as sm
from spanmem.query.expr.nodes import ColumnRef, Literal
from spanmem.query.functions.evaluation import evaluate
from spanmem.query.functions.registry import call
from spanmem.table.interop.importing import import_table

with sm.init(device="cpu") as ctx:
    table = pa.table({"x": [1, None, 3]})
    x = ColumnRef("x", pa.int64())
    expr = call("or", call("not", call("less", x, Literal(pa.scalar(2)))), call("is_null", x))
    result = evaluate([expr], table.schema, next(import_table(ctx.runtime, table).batches))
    print(result.column(0).to_numpy(ctx.runtime, bool))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert printed.stdout == "[False  True  True]\n", printed.stderr


@pytest.mark.parametrize(
    ("sql", "fails"),
    [
        ("i32 * i64 / 0 > 1 and text like '%a%b'", False),
        ("price * (1 - price2)", False),
        ("cast(i8 as bigint)", False),
        ("try_cast(i64 as tinyint)", False),
        ("cast(i64 as tinyint)", True),
        ("wide * wide2", True),
        ("price / price2", True),
    ],
)
def test_only_some_expressions_can_fail(sql, fails):
    assert can_fail(translated(cases.frame(extremes=False), pl.sql_expr(sql))) == fails


def test_generated_text_has_no_value_and_no_name():
    frame = cases.frame(extremes=False)
    template = "text like '%{0}%{0}' and i32 in ({1}) and price * {2} > {2} and f64 < {2}"
    texts = set()
    for values in (("a", "1, 2", "0.25"), ('");//', "7, 8, 9, 10", "0.75")):
        expr = translated(frame, pl.sql_expr(template.format(*values)))
        texts.add(Program.of(expr, frame.to_arrow().schema).source("f"))
    (text,) = texts
    assert "price" not in text


def test_generated_code_computes_a_repeated_part_once_and_skips_absent_masks():
    frame = cases.frame(extremes=False)
    part = col("f643").sqrt()
    schema = pa.schema([pa.field("f643", pa.float64(), nullable=False)])
    program = Program.of(translated(frame, part / (part + 1)), schema)
    assert program.source("f").count("fn::root") == 1
    assert program.value.valid == "true" and not program.code.may_fail
