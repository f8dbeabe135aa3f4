import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.io.opening import open_parquet
from tests import oracle, samples
from tests.io.sources import read_all, read_in_shares

field = pc.field
VALUES = {
    "i": (pa.int32(), [-5, 0, 1, 7, 2**31 - 1]),
    "u": (pa.uint64(), [0, 3, 2**63 + 1, 2**64 - 1]),
    "f": (pa.float64(), [-math.inf, -1.5, -0.0, 0.0, 1.0, math.nan]),
    "d": (pa.decimal128(30, 2), [Decimal(text) for text in ("-1e25", "-0.01", "0.05", "3")]),
    "s": (pa.large_string(), ["", "a", "b", "z" * 5000, "é"]),
    "day": (pa.date32(), [date(1960, 1, 1), date(1995, 3, 15), date(2030, 1, 1)]),
    "t": (pa.timestamp("ms"), [datetime(1969, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 5000)]),
    "b": (pa.bool_(), [False, True]),
}


@st.composite
def comparisons(draw):
    name = draw(st.sampled_from(list(VALUES)))
    (type, values), column = VALUES[name], field(name)
    value = pa.scalar(draw(st.sampled_from(values)), type)
    tests = [column == value, column != value, column < value, column >= value]
    tests += [column.is_null(nan_is_null=True), column.is_valid()]
    # Arrow, which gives the right answers here, tells the two zeros apart in a set. We do not.
    members = [0.0, -0.0] if name == "f" and value.as_py() == 0 else [value.as_py()]
    tests += [column.isin(pa.array([*members, *some], type)) for some in ([], [None])]
    return draw(st.sampled_from(tests))


filters = st.recursive(
    comparisons(),
    lambda inner: st.one_of(
        inner.map(lambda a: ~a),
        st.builds(lambda a, b: a & b, inner, inner),
        st.builds(lambda a, b: a | b, inner, inner),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Row groups of three rows, so that their statistics rule much out."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("mixed") / "mixed.parquet"
    columns = {
        name: pa.array([*values, None], type).take(rng.integers(0, len(values) + 1, 45).repeat(2))
        for name, (type, values) in VALUES.items()
    }
    data = pa.table(columns | {"row": range(90)})
    stored = data.set_column(4, "s", data["s"].cast(pa.string_view()))
    pq.write_table(stored, path, row_group_size=3)
    return path, data


@pytest.mark.slow
@settings(max_examples=150)
@given(filter=filters)
def test_a_filter_keeps_just_the_matching_rows(ctx, mixed, filter):
    path, data = mixed
    found = read_all(ctx, open_parquet(path, ["s", "row"], filter))
    assert found.to_pydict() == data.filter(filter).select(["s", "row"]).to_pydict()
    assert found["s"].type == pa.string_view()


@pytest.mark.parametrize(
    "filter",
    [
        field("row") >= 900,
        field("x") >= 900.0,
        field("s") >= "0900",
        field("code").isin(["0950", "0999"]),
        field("price") > Decimal("899.5"),
        field("t") >= pa.scalar(900, pa.timestamp("us")),
    ],
    ids=str,
)
def test_row_groups_that_are_ruled_out_are_not_read(ctx, tmp_path, filter):
    row, path = pa.array(range(1000)), tmp_path / "a.parquet"
    text = pa.array([f"{i:04}" for i in range(1000)])
    columns = {"row": row, "x": row.cast(pa.float64()), "t": row.cast(pa.timestamp("us"))}
    columns |= {"s": text.cast(pa.string_view()), "code": text.dictionary_encode()}
    columns["price"] = row.cast(pa.decimal128(25, 2))
    pq.write_table(pa.table(columns), path, row_group_size=100, write_page_checksum=True)
    whole = read_all(ctx, open_parquet(path, filter=filter))
    spoilt = pq.read_metadata(path).row_group(9).column(0).dictionary_page_offset
    path.write_bytes(b"PAR1" + bytes(spoilt - 4) + path.read_bytes()[spoilt:])
    assert read_all(ctx, open_parquet(path, filter=filter)).to_pylist() == whole.to_pylist()
    assert whole["row"][-1].as_py() == 999


def test_folders_that_are_ruled_out_are_not_opened(ctx, tmp_path):
    data = pa.table({"v": [1, 2, 3, 4], "year": [2023, 2024, 2025, None]})
    pq.write_to_dataset(data, tmp_path, partition_cols=["year"])
    next((tmp_path / "year=2024").iterdir()).write_text("not Parquet")
    filter = (field("year") > 2024) | field("year").is_null()
    assert read_all(ctx, open_parquet(tmp_path, ["v"], filter))["v"].to_pylist() == [3, 4]
    assert read_all(ctx, open_parquet(tmp_path, ["year"], filter)).to_pydict() == {
        "year": [2025, None]
    }
    assert len(read_all(ctx, open_parquet(tmp_path, filter=field("year") == 1))) == 0


def test_any_payload_passes_a_filter(ctx, tmp_path):
    view = pa.string_view()
    types = [view, pa.binary_view(), pa.list_(view), pa.struct({"a": view}), pa.uuid()]
    types += [pa.map_(pa.int32(), view), pa.dictionary(pa.int8(), pa.string()), pa.null()]
    data = samples.table(0, types, 200).append_column("row", pa.array(range(200)))
    pq.write_table(pa.Table.from_pylist(data.to_pylist(), data.schema), tmp_path / "a.parquet")
    stored = pq.read_table(tmp_path / "a.parquet")
    found = read_all(ctx, open_parquet(tmp_path, filter=field("row") >= 150))
    assert found.schema == stored.schema
    assert oracle.rows_of(found) == oracle.rows_of(stored[150:])
    inner = read_all(ctx, open_parquet(tmp_path, ["row"], field("c3", "a") > "8"))
    wanted = [r["row"] for r in stored.to_pylist() if ((r["c3"] or {}).get("a") or "") > "8"]
    assert inner["row"].to_pylist() == wanted


@pytest.mark.parametrize("names", [["a.b"], ["flag", "a"], ["flag"], ["a", "a.b", "flag", "n"]])
def test_columns_come_in_the_order_asked(tight, tmp_path, names):
    n = np.arange(30_000)
    flags = pa.array(["yes", None, "no"]).take(n // 7 % 3).cast(pa.string_view())
    data = pa.table({"n": n, "a": pa.StructArray.from_arrays([n + 1], ["b"]), "a.b": -n})
    data = data.append_column("flag", flags)
    pq.write_table(data, tmp_path / "a.parquet", row_group_size=7001)
    source = open_parquet(tmp_path).select(names)
    assert source.rows == 30_000 and source.nbytes <= open_parquet(tmp_path).nbytes
    assert read_in_shares(tight, source, 2, allowance=256 << 10).equals(data.select(names))
    assert read_all(tight, source).equals(data.select(names))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"columns": ["user"]}, KeyError, "no column 'user' in events.parquet; it has user_id, ts"),
        ({"filter": field("user") > 1}, KeyError, "no column 'user' in events.parquet; it has"),
        ({"filter": field("user", "id") > 1}, KeyError, "no column 'user' in events.parquet"),
        ({"filter": field("user_id") > "a"}, TypeError, "user_id is int64"),
        ({"filter": field("user_id") + 1}, TypeError, "must give true or false"),
        ({"filter": [("ts", ">", 1)]}, TypeError, "must be a pyarrow expression"),
        ({"columns": []}, ValueError, "name at least one"),
        ({"columns": ["ts", "ts"]}, ValueError, "chosen twice"),
        ({"filesystem": "s3"}, TypeError, "pyarrow or fsspec file system"),
    ],
)
def test_bad_arguments_fail_at_opening(tmp_path, options, error, words):
    pq.write_table(pa.table({"user_id": [1], "ts": [2]}), tmp_path / "events.parquet")
    with pytest.raises(error, match=words):
        open_parquet(tmp_path / "events.parquet", **options)


def test_a_list_of_paths_keeps_its_order(ctx, tmp_path):
    for name in "abc":
        pq.write_table(pa.table({"v": [name]}), tmp_path / f"{name}.parquet")
    source = open_parquet([tmp_path / "c.parquet", f"file://{tmp_path}/[ab].parquet"])
    assert read_all(ctx, source)["v"].to_pylist() == ["c", "a", "b"]
    assert source.description == f"Parquet {tmp_path}/c.parquet and 1 more, 3 files"


def test_a_file_that_changes_after_opening_is_an_error(ctx, tmp_path):
    pq.write_table(samples.numbers(0, 10), tmp_path / "a.parquet")
    source = open_parquet(tmp_path)
    pq.write_table(samples.numbers(0, 20), tmp_path / "a.parquet")
    with pytest.raises(sm.DamagedData, match="has changed since it was opened"):
        read_all(ctx, source)


def test_any_thread_may_go_on_or_stop_and_then_nothing_is_held(tight, tmp_path):
    pq.write_table(samples.numbers(0, 400_000), tmp_path / "a.parquet", row_group_size=20_000)
    tables = open_parquet(tmp_path).read(tight, 4 << 20)
    for step in (tables.__next__, tables.__next__, tables.close):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()
    assert not [t for t in threading.enumerate() if t.name.startswith("spanmem-read")]
    assert tight.memory.reserve("15MiB", "host").nbytes == 15 << 20
