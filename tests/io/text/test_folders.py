"""Folders of CSV and JSON Lines whose files differ, and files of many columns."""

import cProfile
import pstats
import tracemalloc
from collections import deque

import polars as pl
import pyarrow as pa
import pytest

from spanmem.io.opening import open_csv, open_json
from spanmem.io.text import schema_inference
from spanmem.io.text.source import _coalesce_splits
from tests.io.sources import read_all, read_in_shares, tables_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["csv", "jsonl"])
def open_files(request, tmp_path):
    """Write each dict of columns as a file, under the folders in ``at``, and open them all."""

    def write_and_open(*tables, at=None, **options):
        for number, table in enumerate(tables):
            folder = tmp_path / (at[number] if at else "")
            folder.mkdir(exist_ok=True)
            frame = pl.DataFrame(table)
            write = frame.write_csv if request.param == "csv" else frame.write_ndjson
            write(folder / f"{number}.{request.param}")
        return (open_csv if request.param == "csv" else open_json)(tmp_path, **options)

    return write_and_open


def test_columns_unite_by_name(ctx, open_files):
    tables = [
        {"id": [1], "price": [2], "note": [None]},
        {"note": ["x"], "added": [True], "price": [2.5], "id": [2]},
        {"id": [3]},
    ]
    wanted = pl.concat(map(pl.DataFrame, tables), how="diagonal_relaxed").to_dict(as_series=False)
    assert read_in_shares(ctx, open_files(*tables), 2).to_pydict() == wanted
    assert read_all(ctx, open_files(columns=["added"])).to_pydict() == {"added": wanted["added"]}


def test_different_tables_are_refused_until_schema_settles_it(ctx, open_files):
    users, orders = {"id": [1], "name": ["Al"]}, {"id": [2], "total": [5]}
    for schema in (None, {"id": pa.int8()}):
        with pytest.raises(
            ValueError, match=r"may be different tables.*'name', 'total' in schema="
        ):
            open_files(users, orders, schema=schema)
    assert read_all(ctx, open_files(columns=["id"])).to_pydict() == {"id": [1, 2]}
    found = read_all(ctx, open_files(schema={"name": pa.string(), "total": pa.int8()}))
    assert found.to_pydict() == {"id": [1, 2], "name": ["Al", None], "total": [None, 5]}


@pytest.mark.parametrize("columns", [None, ["price"]])
def test_names_in_another_case_are_refused(ctx, open_files, columns):
    tables = [{"id": [1, 2], "Price": [5, None]}, {"id": [3, 4], "price": [6, None]}]
    with pytest.raises(ValueError, match=r"'[Pp]rice' is in .* has '[Pp]rice'.*schema="):
        open_files(*tables, columns=columns)
    source = open_files(columns=columns, schema={"price": pa.int8(), "Price": pa.int8()})
    assert read_all(ctx, source)["price"].to_pylist() == [None, None, 6, None]


def test_a_file_may_not_lack_a_column_that_is_not_nullable(ctx, open_files):
    schema = pa.schema([pa.field("b", pa.int8(), nullable=False)])
    with pytest.raises(ValueError, match=r"1\.\w+, line \d: column 'b' has no value"):
        read_all(ctx, open_files({"a": [1], "b": [1]}, {"a": [2]}, schema=schema))


def test_a_folders_value_takes_its_given_type(ctx, open_files):
    source = open_files({"a": [1]}, at=["year=2024"], columns=["year"], schema={"year": pa.int16()})
    assert read_all(ctx, source) == pa.table({"year": pa.array([2024], pa.int16())})
    with pytest.raises(ValueError, match="'year' is in the names of folders, and a column of some"):
        open_files({"a": [1], "year": [2025]}, at=["year=2025"])


def test_optional_keys_need_not_meet_in_one_file(ctx, tmp_path):
    (tmp_path / "1.jsonl").write_text('{"id": 1}\n{"id": 2, "error": "x"}\n')
    (tmp_path / "2.jsonl").write_text('{"id": 3, "retry": true}\n{"id": 4}\n')
    found = read_all(ctx, open_json(tmp_path))
    assert found["error"].to_pylist() == [None, "x", None, None]
    assert found["retry"].to_pylist() == [None, None, True, None]


def test_files_with_no_header_must_be_equally_wide(tmp_path):
    (tmp_path / "1.csv").write_text("1,2\n")
    (tmp_path / "2.csv").write_text("1,2,3\n")
    with pytest.raises(ValueError, match="differ in their number of columns"):
        open_csv(tmp_path, header=False)


def test_a_first_pass_in_several_rounds(ctx, open_files, monkeypatch):
    monkeypatch.setattr(schema_inference, "_MIN_SPLIT_BYTES", 16)
    monkeypatch.setattr(schema_inference, "_TASKS_PER_RANK", 3)
    table = {"n": list(range(60)), "text": ["x\n1,y\n2,z"] * 60}
    assert read_all(ctx, open_files(table, table)).to_pydict() == {
        k: v * 2 for k, v in table.items()
    }


def wide(columns, rows):
    kinds = [list(range(rows)), [0.5] * rows, ["text"] * rows]
    return {f"c{number}": kinds[number % 3] for number in range(columns)}


def test_the_calls_that_parse_a_batch_grow_linearly_in_its_columns(ctx, open_files):
    def calls(columns):
        source = open_files(wide(columns, 100))
        profile = cProfile.Profile()
        for split in source.splits:
            assert profile.runcall(list, source._read_split(split, 4 << 20, ctx.runtime))
        return pstats.Stats(profile).total_calls

    calls(3)  # loads the kernels
    assert calls(3000) < 15 * calls(300)


def peak_bytes(work):
    """Return the most that Python, NumPy and Arrow each held during ``work``, added up."""
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)


POOLS = []
"""A pool must outlive its buffers."""


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["wide", "tiny values", "sparse"])
def test_parsing_holds_no_more_than_it_reserves(tight, open_files, shape):
    tables = {
        "wide": [wide(3000, 150)],
        "tiny values": [{"a": [1] * 400_000, "b": [None] * 400_000}],
        "sparse": [wide(300, 1), {"c0": [1] * 10_000}],
    }
    source = open_files(*tables[shape])
    next(tables_of(tight, source))  # loads the kernels
    _, batch_bytes, reserved = source._plan(tight, 8 << 20, source.nbytes, 1)

    def parse():
        for split in _coalesce_splits(source.splits, 1 << 30):
            deque(source._read_split(split, batch_bytes, tight.runtime), maxlen=0)

    assert peak_bytes(parse) <= reserved <= 8 << 20


def test_a_row_beyond_its_share_is_counted(tight, tmp_path):
    values = ["x" * 6_000_000, "y"]
    pl.DataFrame({"text": values}).write_csv(tmp_path / "a.csv")
    assert read_all(tight, open_csv(tmp_path / "a.csv"))["text"].to_pylist() == values
    assert 4 * 6e6 < tight.stats().peak_host_bytes < 4 * 6e6 + (16 << 20)


def test_the_values_of_a_long_json_row_are_counted(tight, tmp_path):
    values = [[1] * 500_000, []]
    pl.DataFrame({"ones": values}).write_ndjson(tmp_path / "a.jsonl")
    assert read_all(tight, open_json(tmp_path / "a.jsonl"))["ones"].to_pylist() == values
    assert tight.stats().peak_host_bytes > 64 * 500_000
