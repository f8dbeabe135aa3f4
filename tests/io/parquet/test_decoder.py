"""The kernels' decoding of every type, encoding and writer, against pyarrow's."""

import datetime
import re
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanmem.io.opening import open_parquet
from spanmem.io.parquet.writer.columns import READS_NULL_FIXED_LISTS
from tests import samples
from tests.io.parquet.kernels import (
    ENCODINGS,
    assert_as_pyarrow,
    batches_of,
    decoded,
    host_decoding,
    kernels_from,
    write,
)
from tests.io.sources import read_all, tables_of

pytestmark = pytest.mark.kernels

NOT_IN_PARQUET = ("null", "month_day", "dictionary", "run_end", "fixed_size_binary[0]")
FLAT = [type for type in samples.FLAT if not str(type).startswith(NOT_IN_PARQUET)]
FLAT += [pa.decimal128(digits, 1) for digits in (2, 9, 10, 18, 19, 30)] + [pa.timestamp("ns")]
flat_types = st.sampled_from(FLAT)
leaf_types = flat_types.filter(lambda type: "view" not in str(type))  # pyarrow cannot nest those


def structs_of(types):
    return st.lists(types, min_size=1, max_size=2).map(
        lambda children: pa.struct([(f"f{i}", child) for i, child in enumerate(children)])
    )


elements = leaf_types | structs_of(leaf_types)
list_types = (
    elements.map(pa.list_)
    | elements.map(pa.large_list)
    | leaf_types.map(lambda type: pa.list_(type, 3 if READS_NULL_FIXED_LISTS else -1))
    | leaf_types.map(lambda type: pa.map_(pa.int32(), type))
)
column_types = flat_types | list_types | structs_of(leaf_types | list_types)


@settings(max_examples=200)
@given(
    types=st.lists(column_types, min_size=1, max_size=3),
    rows=st.sampled_from([1, 9, 130, 700]),
    nulls=st.sampled_from([0, 0.3, 1]),
    required=st.booleans(),
    encoding=st.sampled_from(["codes", "overflowing codes", *ENCODINGS]),
    batch_bytes=st.sampled_from([None, 3000]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["snappy", "none", "zstd", "gzip"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "row_group_size": st.sampled_from([100, 1000]),
            "max_rows_per_page": st.sampled_from([50, 1000]),
            "write_page_checksum": st.booleans(),
            "store_decimal_as_integer": st.booleans(),
            "use_deprecated_int96_timestamps": st.booleans(),
        }
    ),
)
def test_every_type_and_encoding(
    ctx, tmp_path, types, rows, nulls, required, encoding, batch_bytes, options
):
    table = samples.table(rows, types, rows, nulls)
    if required and not nulls:
        fields = [field.with_nullable(False) for field in table.schema]
        table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields))
    write(table, path := tmp_path / "a.parquet", encoding, **options)
    with batches_of(ctx, batch_bytes) if batch_bytes else nullcontext():
        found = decoded(ctx, path)
    assert_as_pyarrow(found, path)


def large_table(rows):
    """Columns whose pages have many runs, miniblocks and slices, and texts of all lengths."""
    rng = np.random.default_rng(0)
    wide = rng.integers(-(2**63), 2**63, rows)
    words = pa.array(["", "a", "\0\0\0\0\0", "seven 7", "the same start", "the same start again"])
    lengths = rng.choice([0, 3, 30, 300, 5000], rows, p=[0.1, 0.3, 0.58, 0.019, 0.001])
    noise = rng.choice(np.array([0, 0, 1, 97], np.uint8), lengths.sum()).tobytes()
    ends = lengths.cumsum().tolist()
    return pa.table(
        {
            "wide": wide,
            "runs": pa.array(wide.repeat(9)[:rows] % 1000, mask=wide % 20 == 0),
            "sorted": np.cumsum(wide % 50).astype(np.int32),
            "real": pa.array(rng.random(rows, np.float32), mask=np.arange(rows) < rows // 2),
            "flag": pa.array(wide % 2 == 0, mask=wide % 7 == 0),
            "words": words.take(pa.array(wide % len(words), mask=wide % 11 == 0)),
            "ids": np.char.add("customer#", np.sort(wide % 10**9).astype(str)),
            "bytes": [noise[end - length : end] for end, length in zip(ends, lengths, strict=True)],
            "lists": pa.ListArray.from_arrays(np.sort(rng.integers(0, rows, rows + 1)), wide),
        }
    )


@pytest.mark.parametrize("encoding", ["codes", *ENCODINGS])
@pytest.mark.parametrize(("compression", "version"), [("snappy", "1.0"), ("zstd", "2.0")])
def test_large_pages(ctx, tmp_path, encoding, compression, version):
    options = {"compression": compression, "data_page_version": version}
    options |= {"max_rows_per_page": 30_000, "write_page_checksum": True}
    write(large_table(40_000), path := tmp_path / "a.parquet", encoding, **options)
    assert_as_pyarrow(decoded(ctx, path), path)


@pytest.mark.parametrize("encoding", ["codes", "prefixes"])
def test_more_pages_than_a_block_has_threads(ctx, tmp_path, encoding):
    table = large_table(3000).select(["runs", "words", "ids", "lists"])
    options = {"max_rows_per_page": 5, "write_batch_size": 5, "row_group_size": 2000}
    write(table, path := tmp_path / "a.parquet", encoding, **options)
    assert_as_pyarrow(decoded(ctx, path), path)


def test_public_files(ctx, public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    left = {}
    for path in paths:
        with host_decoding(ctx) as details:
            assert_as_pyarrow(decoded(ctx, path, left=None), path)
        for reason in re.findall(r"\((.*?)\)", " ".join(details)):
            left.setdefault(reason, set()).add(path.stem)
    assert len(paths) == 57
    assert left.pop("its codec") == {path.stem for path in paths if "lz4" in path.stem}
    assert len(left.pop("lists within lists")) == 5
    assert left == {"the type null": {"null_list"}}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip"])
def test_duckdbs_files(ctx, tmp_path, version, codec):
    path, table = tmp_path / "a.parquet", large_table(20_000)  # noqa: F841 (DuckDB finds it)
    rows = "*, (sorted / 8)::decimal(12, 3) a, wide::hugeint::decimal(30, 0) b, {'x': lists} c"
    options = f"parquet_version {version}, compression {codec}"
    pytest.importorskip("duckdb").sql(
        f"copy (select {rows} from \"table\") to '{path}' ({options})"
    )
    assert_as_pyarrow(decoded(ctx, path), path)


@pytest.mark.parametrize("page_bytes", [5000, None])
@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip"])
def test_polars_files(ctx, tmp_path, page_bytes, codec):
    polars, path = pytest.importorskip("polars"), tmp_path / "a.parquet"
    frame = polars.from_arrow(large_table(20_000)).with_columns(
        price=polars.col("sorted").cast(polars.Decimal(20, 2)), both=polars.struct("flag", "lists")
    )
    frame.write_parquet(path, compression=codec, data_page_size=page_bytes, row_group_size=8000)
    assert_as_pyarrow(decoded(ctx, path), path)


@pytest.mark.parametrize("times", ["int64", "int96"])
@pytest.mark.parametrize("codec", [None, "SNAPPY", "ZSTD", "GZIP"])
def test_fastparquets_files(ctx, tmp_path, times, codec):
    fastparquet, path = pytest.importorskip("fastparquet"), tmp_path / "a.parquet"
    frame = large_table(5000).drop_columns(["lists", "flag"]).to_pandas()
    frame["at"] = frame["sorted"].astype("datetime64[ns]")
    frame["kind"] = frame["words"].astype("category")
    fastparquet.write(str(path), frame, 2000, compression=codec, times=times)
    assert_as_pyarrow(decoded(ctx, path), path)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("batch_bytes", [1000, 1 << 20])
def test_categories_keep_their_order_and_those_unused(ctx, tmp_path, ordered, batch_bytes):
    codes = pa.array(np.arange(5000) % 3, pa.int8(), mask=np.arange(5000) % 7 == 0)
    column = pa.DictionaryArray.from_arrays(codes, ["low", "mid", "high", "top"], ordered=ordered)
    pq.write_table(pa.table({"c": column}), path := tmp_path / "a.parquet", 2000)
    with batches_of(ctx, batch_bytes):
        found = decoded(ctx, path)
    assert_as_pyarrow(found, path)
    assert all(chunk.dictionary.equals(column.dictionary) for chunk in found["c"].chunks)


def test_one_column_is_left_to_pyarrow_and_the_profile_says_why(ctx, tmp_path):
    columns = {"n": range(500), "deep": [[[i], []] for i in range(500)], "s": ["a", "b"] * 250}
    columns |= {"packed": range(500), "narrow": pa.array(range(500), pa.int16())}
    codecs = {"n": "snappy", "s": "zstd", "packed": "lz4"}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", 200, compression=codecs)
    left = "deep (lists within lists), packed (its codec), narrow (a conversion to another type)"
    found = decoded(ctx, path, [left], schema={"narrow": pa.int64()})
    assert found.equals(pa.table(columns | {"narrow": range(500)}).cast(found.schema))


def test_a_read_with_a_filter_and_folders(ctx, tmp_path):
    data = samples.table(0, [pa.int32(), pa.string_view(), pa.decimal128(12, 2)], 3000)
    for part, compression in enumerate(["snappy", "zstd"]):
        (tmp_path / f"p={part}").mkdir()
        pq.write_table(data, tmp_path / f"p={part}/a.parquet", 700, compression=compression)
    found = decoded(ctx, tmp_path, columns=["c2", "p", "c1"], filter=pc.field("c0") > 0)
    kept = [row for row in data.to_pylist() if (row["c0"] or 0) > 0]
    wanted = [{"c2": row["c2"], "p": p, "c1": row["c1"]} for p in (0, 1) for row in kept]
    assert found.to_pylist() == wanted


def test_spark_timestamps_in_microseconds(ctx, tmp_path):
    times = [datetime.datetime(year, 12, 31, 1, 2, 3, 4) for year in (1500, 1969, 9999)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"t": times}), tmp_path / "a.parquet", **options)
    assert decoded(ctx, tmp_path)["t"].to_pylist() == times


@pytest.mark.parametrize("type", [pa.list_(pa.float32()), pa.list_(pa.float32(), 1000)], ids=str)
def test_a_row_group_beyond_the_budget_is_read_a_few_pages_at_a_time(tight, tmp_path, type):
    values = np.random.default_rng(0).random(6_000_000, np.float32)
    data = pa.table({"id": range(6000), "v": pa.FixedSizeListArray.from_arrays(values, 1000)})
    data = data.cast(pa.schema({"id": pa.int64(), "v": type}))
    options = {"data_page_size": 100_000, "use_dictionary": False}
    pq.write_table(data, path := tmp_path / "a.parquet", **options)
    assert decoded(tight, path).equals(data)
    stats = tight.stats()
    assert max(stats.peak_host_bytes, stats.peak_device_bytes) <= 16 << 20


@pytest.mark.parametrize("encoding", ["codes", "prefixes"])
def test_text_that_swells_comes_in_small_batches(tight, tmp_path, encoding):
    data = pa.table({"s": ["x"] * 20_000 + ["y" * 5000, "y" * 5001] * 2000 + ["z"] * 20_000})
    write(data, path := tmp_path / "a.parquet", encoding, max_rows_per_page=100)
    assert decoded(tight, path).equals(data)
    with kernels_from(0):
        assert len(list(tables_of(tight, open_parquet(path)))) < 100


def test_a_page_whose_shared_prefixes_swell_beyond_the_budget_is_left_to_pyarrow(tight, tmp_path):
    texts = {"long": "y" * 4000} | {f"short{i}": "y" * 100 for i in range(16)}
    data = pa.table({name: pa.repeat(text, 5000) for name, text in texts.items()})
    write(data, path := tmp_path / "a.parquet", "prefixes")
    assert decoded(tight, path, ["long (pages too large for the budget)"]).equals(data)


@pytest.mark.parametrize("from_bytes", [0, 1 << 30], ids=["kernels", "pyarrow"])
def test_empty_row_groups_between_others(ctx, tmp_path, from_bytes):
    data = pa.table({"n": range(5), "s": list("abcde")})
    with pq.ParquetWriter(path := tmp_path / "a.parquet", data.schema) as writer:
        for rows in (0, 5, 0, 0, 3, 2, 0):
            writer.write_table(data[:rows])
    with kernels_from(from_bytes):
        assert_as_pyarrow(read_all(ctx, open_parquet(path)), path)


def test_a_gpu_rank_imports_no_numba(device, tmp_path):
    pq.write_table(large_table(40_000), tmp_path / "a.parquet")
    program = f"""
import sys, spanmem as sm
with sm.init(device={device!r}):
    assert sm.read_parquet({str(tmp_path)!r}).collect().num_rows == 40_000
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
