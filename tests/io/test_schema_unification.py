"""Files whose columns differ, as Parquet and as Arrow IPC."""

from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.opening import open_ipc, open_parquet
from spanmem.io.parquet.reader.budget import KERNELS_FROM_BYTES
from tests.io.sources import read_all, read_in_shares, tables_of

field = pc.field


def write_ipc(table, path):
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)


@pytest.fixture(params=["parquet", "ipc"])
def united(request, ctx, tmp_path):
    """Return a function that writes each table as a file, and reads them as one."""
    formats = {"parquet": (pq.write_table, open_parquet), "ipc": (write_ipc, open_ipc)}
    write, open = formats[request.param]

    def read(*tables, **options):
        for number, table in enumerate(tables):
            write(pa.table(table), tmp_path / f"{number}.{request.param}")
        found = read_in_shares(ctx, open(tmp_path, **options), 2)
        found.validate(full=True)
        return found

    return read


def codes(index, values=None, ordered=False):
    return pa.dictionary(index, values or pa.string(), ordered)


def test_an_evolved_table_reads_as_duckdb_unites_it(ctx, public_data):
    folder = public_data / "ordinary" / "evolved"
    wanted = pa.table(duckdb.read_parquet(f"{folder}/*.parquet", union_by_name=True))
    assert sm.read_parquet(folder, ctx=ctx).collect().to_pylist() == wanted.to_pylist()
    for filter in (field("email").is_null(), field("email") > "a", ~field("email").isin(["x"])):
        found = sm.read_parquet(folder, ["name"], filter, ctx=ctx).collect()
        assert found["name"].to_pylist() == wanted.filter(filter)["name"].to_pylist()
    assert sm.read_parquet(folder, ["email"], ctx=ctx).collect()["email"].null_count == 5


@pytest.mark.parametrize("own_kernels_from", [0, 1 << 30])
def test_text_from_several_tools_is_one_column(ctx, tmp_path, monkeypatch, own_kernels_from):
    monkeypatch.setitem(KERNELS_FROM_BYTES, ctx.device, own_kernels_from)
    duckdb.sql("select 0 as n, 'duck' as s").write_parquet(str(tmp_path / "0.parquet"))
    pl.DataFrame({"s": ["bear"], "n": [1]}).write_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"n": [2], "s": pd.Categorical(["panda"])}).to_parquet(tmp_path / "2.parquet")
    duckdb.sql("select 3 as n, null as s").write_parquet(str(tmp_path / "3.parquet"))
    pd.DataFrame({"n": [4], "s": [float("nan")]}).to_parquet(tmp_path / "4.parquet")
    pd.DataFrame({"n": [], "s": []}).to_parquet(tmp_path / "5.parquet")
    found = sm.read_parquet(tmp_path, ctx=ctx).collect()
    assert found.schema.types == [pa.int64(), pa.large_string()]
    assert found.to_pydict() == {"n": [0, 1, 2, 3, 4], "s": ["duck", "bear", "panda", None, None]}
    assert sm.read_parquet(tmp_path, filter=field("s") > "c", ctx=ctx).count() == 2


NOON = datetime(2024, 1, 31, 12)
WIDENINGS = [
    ([-1], pa.int8(), [2**32 - 1], pa.uint32(), pa.int64()),
    ([255], pa.uint8(), [2**64 - 1], pa.uint64(), pa.uint64()),
    ([2**31 - 1], pa.int32(), [0.1], pa.float32(), pa.float64()),
    ([0.1], pa.float16(), [0.1], pa.float32(), pa.float32()),
    ([2**63 - 1], pa.int64(), [Decimal("0.25")], pa.decimal128(3, 2), pa.decimal128(21, 2)),
    ([10**37], pa.decimal128(38), [Decimal("0.5")], pa.decimal128(1, 1), pa.decimal256(39, 1)),
    ([NOON], pa.timestamp("ms"), [NOON], pa.timestamp("us"), pa.timestamp("us")),
    ([5], pa.timestamp("ms", "+02:00"), [7], pa.timestamp("us", "UTC"), pa.timestamp("us", "UTC")),
    ([5], pa.time32("ms"), [7], pa.time64("us"), pa.time64("us")),
    ([5], pa.duration("s"), [7], pa.duration("us"), pa.duration("us")),
    ([], pa.null(), [["a"]], pa.list_(pa.string()), pa.list_(pa.string())),
    (["a"], pa.string_view(), ["b"], codes(pa.int8()), pa.large_string()),
    (["a"], codes(pa.int8()), ["b"], codes(pa.int32()), codes(pa.int32())),
    ([b"ab"], pa.binary(2), [b"c"], pa.binary_view(), pa.large_binary()),
    (["{}"], pa.json_(), ["b"], pa.string(), pa.string()),
    ([[], [None]], pa.list_(pa.null()), [[1]], pa.list_(pa.int8()), pa.list_(pa.int8())),
    (
        [[1, None], []],
        pa.list_(pa.int8()),
        [[2**40]],
        pa.large_list(pa.int64()),
        pa.large_list(pa.int64()),
    ),
    (
        [[("k", 1), ("l", None)]],
        pa.map_(pa.string(), pa.int8()),
        [[("m", 2**40)]],
        pa.map_(pa.large_string(), pa.int64()),
        pa.map_(pa.large_string(), pa.int64()),
    ),
    (
        [[{"a": 1}, None]],
        pa.list_(pa.struct([pa.field("a", pa.int8(), nullable=False)])),
        [[{"a": 300, "b": "x"}]],
        pa.list_(pa.struct([("b", pa.string()), pa.field("a", pa.int16(), nullable=False)])),
        pa.list_(pa.struct([pa.field("a", pa.int16(), nullable=False), ("b", pa.string())])),
    ),
]


@pytest.mark.parametrize("case", WIDENINGS, ids=lambda case: f"{case[1]} and {case[3]}")
def test_columns_are_widened_without_loss(united, case):
    first, first_type, second, second_type, type = case
    parts = pa.array([None, *first] * 2, first_type), pa.array([*second, None], second_type)
    found = united({"c": parts[0]}, {"c": parts[1]})["c"]
    wanted = pa.array(parts[0].to_pylist() + parts[1].to_pylist(), type)
    assert found.type == type and found.to_pylist() == wanted.to_pylist()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([2**53 + 1], [0.5]),
        ([-1], pa.array([1], pa.uint64())),
        ([1], ["1"]),
        ([True], [1]),
        ([b"a"], ["a"]),
        ([NOON], [NOON.replace(tzinfo=UTC)]),
        ([{"Price": 1}], [{"price": 1}]),
        (pa.array(["a"], codes(pa.int8(), ordered=True)), ["a"]),
    ],
)
def test_a_conflict_is_refused_only_if_the_column_is_read(united, first, second):
    tables = {"n": [1], "c": first}, {"c": second, "n": [2]}
    with pytest.raises(ValueError, match=r"column 'c' is .* in .*0\..* but .* in .*1\..*schema="):
        united(*tables)
    assert united(*tables, columns=["n"]).to_pydict() == {"n": [1, 2]}


def test_columns_that_no_one_file_has_need_a_schema(united):
    tables = {"n": [1], "name": ["Al"]}, {"n": [2], "total": [6]}
    with pytest.raises(ValueError, match=r"'name' is in .*, and 'total' in .*schema="):
        united(*tables)
    found = united(*tables, schema={"total": pa.int64()})
    assert found.to_pydict() == {"n": [1, 2], "name": ["Al", None], "total": [None, 6]}


def test_names_in_another_case_need_a_schema(united):
    tables = {"n": [1], "Price": [5]}, {"n": [2], "price": [6]}
    for options in ({}, {"schema": {"n": pa.int8()}}, {"columns": ["price"]}):
        with pytest.raises(ValueError, match=r"'price' is in .* has 'Price'.*schema="):
            united(*tables, **options)
    found = united(*tables, schema={"Price": pa.int64(), "price": pa.int64()})
    assert found.to_pydict() == {"n": [1, 2], "Price": [5, None], "price": [None, 6]}
    with pytest.raises(KeyError, match="no column 'prize'"):
        united(*tables, schema={"prize": pa.int64()})


@pytest.mark.parametrize(
    ("values", "type", "wanted"),
    [
        ([2**60, 3], pa.float64(), [2.0**60, 3.0]),
        ([3.0, None], pa.int8(), [3, None]),
        ([0.5, float("inf")], pa.float32(), [0.5, float("inf")]),
        ([7], pa.decimal128(3, 2), [Decimal(7)]),
        ([7], pa.string_view(), ["7"]),
        (["7", "1.5"], pa.float64(), [7, 1.5]),
        ([b"a"], pa.string(), ["a"]),
        (["a", None, "a"], codes(pa.int8()), ["a", None, "a"]),
        ([datetime(2024, 1, 31)], pa.date32(), [date(2024, 1, 31)]),
        ([[1, 2], None], pa.list_(pa.int8(), 2), [[1, 2], None]),
    ],
)
def test_a_schema_converts_values_that_fit(united, values, type, wanted):
    found = united({"c": values}, schema={"c": type})["c"]
    assert found.type == type and found.to_pylist() == wanted


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([2**53 + 1], pa.float64()),
        ([2**63 - 1], pa.float64()),
        (["9007199254740993"], pa.float64()),
        ([0.1], pa.float32()),
        ([1.5], pa.int64()),
        ([0.125], pa.decimal128(5, 2)),
        ([Decimal("0.12345678901234567890123")], pa.float64()),
        ([300], pa.int8()),
        ([2], pa.bool_()),
        ([b"\xff"], pa.string()),
        ([NOON], pa.date32()),
        ([NOON], pa.time64("us")),
        ([NOON], pa.timestamp("us", "UTC")),
        ([datetime(9999, 1, 1)], pa.timestamp("ns")),
        ([[0.1]], pa.list_(pa.float32())),
        ([{"a": 1, "b": 2}], pa.struct({"a": pa.int64()})),
        ([[1]], pa.int64()),
        ([1], pa.null()),
    ],
)
def test_a_schema_never_changes_a_value(united, values, type):
    with pytest.raises(ValueError, match=r"column 'c' of .*0\..* cannot be read as") as raised:
        united({"c": values}, schema={"c": type})
    assert not isinstance(raised.value, sm.DamagedData)


def test_nulls_are_refused_where_the_schema_forbids_them(united):
    schema = pa.schema([pa.field("c", pa.int64(), nullable=False)])
    with pytest.raises(ValueError, match="declared not null"):
        united({"n": [1], "c": [1]}, {"n": [2]}, schema=schema)


def test_a_filter_sees_the_converted_values_and_never_changes_the_schema(ctx, tmp_path):
    tables = {"k=1": {"n": ["9", "10"]}, "k=2": {"n": [3], "more": [0.5]}}
    for folder, table in tables.items():
        (tmp_path / folder).mkdir()
        pq.write_table(pa.table(table), tmp_path / folder / "a.parquet")
    schema = {"n": pa.int16()}
    source = open_parquet(tmp_path, filter=(field("k") == 1) & (field("n") > 9), schema=schema)
    assert source.schema == open_parquet(tmp_path, schema=schema).schema
    assert read_all(ctx, source).to_pylist() == [{"n": 10, "more": None, "k": 1}]


def test_a_filter_passes_null_structs_with_required_fields(ctx, tmp_path):
    type = pa.struct([pa.field("a", pa.int8(), nullable=False), ("s", pa.string_view())])
    pq.write_table(pa.table({"n": [0], "c": pa.array([{"a": 1}], type)}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"n": [1]}), tmp_path / "1.parquet")
    found = read_all(ctx, open_parquet(tmp_path, filter=field("c", "a").is_null()))
    assert found.to_pylist() == [{"n": 1, "c": None}]


def test_the_nulls_of_a_wide_absent_column_are_made_in_small_batches(tight, tmp_path, monkeypatch):
    wide = pa.array([[0.5] * 500], pa.list_(pa.float32(), 500))
    write_ipc(pa.table({"n": [0], "embedding": wide}), tmp_path / "0.arrow")
    write_ipc(pa.table({"n": range(20_000)}), tmp_path / "1.arrow")
    nulls, counts = pa.nulls, []
    monkeypatch.setattr(pa, "nulls", lambda rows, *type: counts.append(rows) or nulls(rows, *type))
    assert sum(map(len, tables_of(tight, open_ipc(tmp_path)))) == 20_001
    assert max(counts) * 2000 < 4 << 20


def test_files_that_store_no_values_are_refused_by_name(ctx, public_data):
    with pytest.raises(ValueError, match=r"no_columns\.parquet has no columns"):
        open_parquet(public_data / "ordinary" / "no_columns.parquet")
    path = public_data / "ordinary" / "empty_group_test.parquet"
    with pytest.raises(ValueError, match=r"column 'nested' .* no fields.*columns="):
        open_parquet(path)
    names = ["optional_data", "id"]
    assert read_all(ctx, open_parquet(path, names)).equals(pq.read_table(path).select(names))
