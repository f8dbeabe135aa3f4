"""The files that our own kernels write, as other libraries read them."""

import errno
import itertools
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.io.commit.disk import DiskStagingFolder
from spanmem.io.parquet.compression import nvcomp
from spanmem.io.parquet.writer import files, kernel_writer
from spanmem.io.parquet.writer.columns import READS_NULL_FIXED_LISTS
from spanmem.io.parquet.writer.encoding import chunk_table
from spanmem.io.parquet.writer.options import WRITER_OPTIONS
from spanmem.table import layout
from tests import coded, oracle, samples

CODECS = ["snappy", "zstd", "none"]
NOT_AS_THEY_ARE = ("null", "month_day", "time32[s]", "dictionary", "run_end")
FLAT = [type for type in samples.FLAT if not str(type).startswith(NOT_AS_THEY_ARE)]
FLAT += [pa.decimal128(digits, 1) for digits in (3, 9, 10, 18, 19, 30)]
FLAT += [pa.decimal256(12, 1), pa.decimal256(40, 1), pa.timestamp("ns"), pa.time32("ms")]
WRAPPERS = [
    pa.list_,
    pa.large_list,
    lambda inner: pa.map_(pa.int32(), inner),
    lambda inner: pa.struct([("a.b", inner), ("c", pa.string())]),
    *[lambda inner: pa.list_(inner, 2)] * READS_NULL_FIXED_LISTS,
]
NESTED = st.builds(
    lambda outer, inner, leaf: outer(inner(leaf)),
    st.sampled_from(WRAPPERS),
    st.sampled_from([lambda leaf: leaf, *WRAPPERS]),
    st.sampled_from([type for type in FLAT if "view" not in str(type)]),
)


@pytest.fixture(autouse=True)
def kernels_for_any_size(monkeypatch):
    monkeypatch.setattr(files, "KERNELS_FROM_BYTES", 0)


def write(ctx, path, *tables, compression="snappy", by="spanmem"):
    """Write some tables as one file, and return its metadata."""
    pieces = [t if isinstance(t, sm.Table) else sm.Table.from_arrow(t) for t in tables]
    options = files.WriteOptions(allowance=192 << 20, compression=compression)
    staging = DiskStagingFolder(path.parent)
    files.write_files(ctx, staging, tables[0].schema, [(path.name, lambda _: pieces)], options)
    metadata = pq.read_metadata(path)
    assert metadata.created_by.startswith(by)
    return metadata


def by_pyarrow(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=max(len(table), 1), **WRITER_OPTIONS, **options)
    return sink.getvalue()


def read(path):
    return pq.ParquetFile(path, page_checksum_verification=True).read()


def chunks_of(group):
    return [group.column(i) for i in range(group.num_columns)]


def facts(chunk):
    statistics = chunk.statistics
    extremes = statistics.has_min_max and (statistics.min_raw, statistics.max_raw)
    # Whether an empty list counts as a null depends on pyarrow's version.
    is_in_list = ".list." in chunk.path_in_schema or ".key_value." in chunk.path_in_schema
    null_count = None if is_in_list and pa.__version__.startswith("25.") else statistics.null_count
    return chunk.path_in_schema, chunk.num_values, null_count, repr(extremes)


def assert_as_pyarrow_writes(path, table):
    """Compare the schema, the rows and each row group's statistics."""
    found = pq.ParquetFile(path)
    assert found.schema_arrow.equals(pq.read_schema(by_pyarrow(table[:0])), check_metadata=True)
    assert oracle.rows_of(read(path)) == oracle.rows_of(table)
    start = 0
    for group in map(found.metadata.row_group, range(found.num_row_groups)):
        theirs = pq.read_metadata(by_pyarrow(table.slice(start, group.num_rows))).row_group(0)
        assert list(map(facts, chunks_of(group))) == list(map(facts, chunks_of(theirs)))
        start += group.num_rows


@settings(max_examples=120)
@given(
    types=st.lists(st.sampled_from(FLAT) | NESTED, min_size=1, max_size=3),
    rows=st.sampled_from([1, 9, 34, 130, 700]),
    nulls=st.sampled_from([0, 0.3, 1]),
    required=st.booleans(),
    compression=st.sampled_from(CODECS),
    page_cost=st.sampled_from([700, chunk_table.PAGE_COST]),
    group_rows=st.sampled_from([300, 1000]),
)
def test_seeded_tables_are_written_as_pyarrow_writes_them(
    ctx, tmp_path, monkeypatch, types, rows, nulls, required, compression, page_cost, group_rows
):
    monkeypatch.setattr(chunk_table, "PAGE_COST", page_cost)
    monkeypatch.setattr(kernel_writer, "MAX_GROUP_ROWS", group_rows)
    table = samples.table(rows, types, rows, nulls)
    if required and not nulls:
        schema = pa.schema(field.with_nullable(False) for field in table.schema)
        table = pa.Table.from_arrays(table.columns, schema=schema)
    write(
        ctx, tmp_path / "a.parquet", table[: rows // 3], table[rows // 3 :], compression=compression
    )
    assert_as_pyarrow_writes(tmp_path / "a.parquet", table)


@pytest.mark.parametrize("nulls", [0, 0.2])
def test_every_flat_type(ctx, tmp_path, nulls):
    table = samples.table(0, FLAT, 2500, nulls)
    write(ctx, tmp_path / "a.parquet", table)
    assert_as_pyarrow_writes(tmp_path / "a.parquet", table)


def test_types_that_parquet_lacks_are_cast(ctx, tmp_path):
    table = samples.table(0, [pa.timestamp("s", "UTC"), pa.time32("s"), pa.null()], 300)
    table = table.append_column("day", pa.array(np.arange(-150, 150) * 86_400_000, pa.date64()))
    write(ctx, tmp_path / "a.parquet", table)
    assert read(tmp_path / "a.parquet").equals(pq.read_table(by_pyarrow(table)))
    late = pa.table({"late": pa.array([1 << 62], pa.timestamp("s"))})
    with pytest.raises(ValueError, match="column 'late' cannot be written as Parquet"):
        write(ctx, tmp_path / "a.parquet", late)


@pytest.mark.parametrize("coding", coded.CODINGS[1:])
@pytest.mark.parametrize("distinct", [5, 400, 1 << 30])
def test_text_that_is_coded_in_memory(ctx, tmp_path, coding, distinct):
    numbers = np.random.default_rng(0).integers(0, distinct, 1200)
    columns = {
        "text": pa.array(numbers.astype(str), mask=numbers % 5 == 0),
        "fixed": pa.array(numbers).view(pa.binary(8)),
    }
    table = pa.table(columns)
    write(ctx, tmp_path / "a.parquet", coded.table(ctx, table, coding, batch_rows=500))
    assert_as_pyarrow_writes(tmp_path / "a.parquet", table)


def test_entries_that_no_row_uses_are_not_written(ctx, tmp_path):
    table = coded.table(ctx, pa.table({"text": np.arange(2000).astype(str)}), "shared")
    first_rows = sm.Table.from_record_batches(ctx.runtime, table.schema, table.record_batches()[:1])
    chunk = write(ctx, tmp_path / "a.parquet", first_rows).row_group(0).column(0)
    assert (chunk.statistics.min, chunk.statistics.max) == ("0", "99")
    assert chunk.total_uncompressed_size < 1000


def test_offsets_of_64_bits(ctx, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_NARROW_OFFSET", 50)
    table = samples.table(0, [pa.string(), pa.list_(pa.list_(pa.binary()))], 300)
    write(ctx, tmp_path / "a.parquet", table)
    assert_as_pyarrow_writes(tmp_path / "a.parquet", table)


def test_public_files_are_written_back(ctx, public_data, tmp_path):
    by_kernels = 0
    for path in sorted((public_data / "parquet-testing").glob("*.parquet")):
        table = pq.read_table(path)
        metadata = write(ctx, tmp_path / path.name, table, by="")
        by_kernels += metadata.created_by.startswith("spanmem")
        assert oracle.rows_of(read(tmp_path / path.name)) == oracle.rows_of(table), path
    assert by_kernels > 30


def mixed_table(rows):
    """Columns that call for each encoding, with more distinct values than a dictionary takes."""
    rng = np.random.default_rng(0)
    wide = rng.integers(-(2**63), 2**63, rows)
    words = ["", "a", "a\0", "seven 7", "eight  8", "eight  9", "the same end", "The same end"]
    return pa.table(
        {
            "id": np.arange(rows),
            "hash": pa.array(wide.view(np.uint64), mask=wide % 5 == 0),
            "wrapping": pa.array(wide.astype(np.int32), mask=wide % 3 == 0),
            "sparse": wide[rng.integers(0, 3000, rows)],
            "late": pa.array(wide % 1000, mask=np.arange(rows) < rows * 0.7),
            "price": pa.array(wide % 10**7).cast(pa.decimal128(21, 2)).cast(pa.decimal128(12, 2)),
            "time": pa.array(wide >> 33, pa.timestamp("ms")),
            "step": np.cumsum(rng.integers(-(2**27), 2**27, rows)) + 2**50,
            "falling": (2**31 + rows // 2 - np.arange(rows)).astype(np.uint32),
            "runs": pa.array(np.sort(wide % 997)[::-1] << 40, mask=wide % 1000 == 0),
            "noise": rng.random(rows),
            "word": pa.array(words).take(wide % len(words)),
            "name": wide.astype(str),
            "flag": pa.array(wide % 2 == 0, mask=wide % 7 == 0),
            "none": pa.nulls(rows, pa.int16()),
        }
    )


def nested_table(rows):
    rng = np.random.default_rng(0)
    floats = pa.array(rng.random(24 * rows, np.float32))
    types = [pa.list_(pa.int64()), pa.struct([("tags", pa.list_(pa.string())), ("on", pa.bool_())])]
    table = samples.table(0, [*types, pa.decimal128(30, 2)], rows).replace_schema_metadata()
    return table.append_column("embedding", pa.FixedSizeListArray.from_arrays(floats, 24))


def test_each_column_gets_the_encoding_that_suits_it(ctx, tmp_path):
    table = mixed_table(140_000)
    group = write(ctx, tmp_path / "a.parquet", table).row_group(0)
    encodings = {chunk.path_in_schema: chunk.encodings for chunk in chunks_of(group)}
    deltas = [name for name in encodings if "DELTA_BINARY_PACKED" in encodings[name]]
    coded = [name for name in encodings if "RLE_DICTIONARY" in encodings[name]]
    assert deltas == ["id", "late", "step", "falling"]
    assert coded == ["sparse", "runs", "word"]
    assert_as_pyarrow_writes(tmp_path / "a.parquet", table)


def read_by_libcudf(path):
    plc = pytest.importorskip("pylibcudf")
    source = plc.io.SourceInfo([str(path)])
    found = plc.io.parquet.read_parquet(plc.io.parquet.ParquetReaderOptions.builder(source).build())

    def metadata(name, children):
        return plc.interop.ColumnMetadata(name, children_meta=[metadata(*c) for c in children])

    names = found.column_names(include_children=True)
    return found.tbl.to_arrow(metadata=[metadata(*name) for name in names])


READERS = {
    "duckdb": lambda path: pa.table(pytest.importorskip("duckdb").read_parquet(str(path))),
    "polars": lambda path: pa.table(pytest.importorskip("polars").read_parquet(path)),
    "libcudf": read_by_libcudf,
    "spanmem": lambda path: sm.read_parquet(path).collect(),
}


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("reader", READERS)
def test_other_libraries_read_the_files(ctx, tmp_path, reader, compression):
    for table in (mixed_table(70_000), nested_table(7000)):
        metadata = write(ctx, tmp_path / "a.parquet", table, compression=compression)
        codec = metadata.row_group(0).column(0).compression
        assert codec == {"none": "UNCOMPRESSED"}.get(compression, compression.upper())
        found = READERS[reader](tmp_path / "a.parquet")
        assert found.cast(table.schema).equals(table)


@pytest.mark.parametrize("compression", CODECS)
def test_fastparquet_reads_the_files(ctx, tmp_path, compression):
    fastparquet = pytest.importorskip("fastparquet")
    table = mixed_table(70_000).drop_columns(["price", "none"])
    write(ctx, tmp_path / "a.parquet", table, compression=compression)
    found = pa.table(fastparquet.ParquetFile(str(tmp_path / "a.parquet")).to_pandas())
    assert found.cast(table.schema).equals(table)


def test_long_values_get_pages_of_their_own_and_no_extremes(ctx, tmp_path):
    texts = ["x"] * 9000
    texts[7000:7003] = ["y" * 1_500_000, "z" * 700_000, "w" * 700_000]
    lists = [[1]] * 8999 + [list(range(150_000))]
    table = pa.table({"text": texts, "same": ["q" * 4096] * 10 + ["p"] * 8990, "list": lists})
    group = write(ctx, tmp_path / "a.parquet", table).row_group(0)
    assert read(tmp_path / "a.parquet").equals(table)
    assert [chunk.statistics.has_min_max for chunk in chunks_of(group)] == [False, True, True]


def test_the_extremes_of_floats_and_wide_decimals(ctx, tmp_path):
    nan, large = float("nan"), Decimal(2**64)
    floats = {"nan": [nan, nan], "one": [nan, 1.0], "zero": [0.0, 0.0], "minus": [-0.0, -1.0]}
    decimals = {"carry": [large, large - 1], "signs": [-large, Decimal(2**63)]}
    columns = {name: pa.array(values, pa.float32()) for name, values in floats.items()}
    columns |= {name: pa.array(values, pa.decimal128(30)) for name, values in decimals.items()}
    write(ctx, tmp_path / "a.parquet", pa.table(columns))
    assert_as_pyarrow_writes(tmp_path / "a.parquet", pa.table(columns))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.binary(max_size=300), st.integers(1, 700)), max_size=6), st.booleans())
def test_snappy_takes_any_repeats(ctx, tmp_path, repeats, noisy):
    noise = np.random.default_rng(0).bytes(70_000 * noisy)
    table = pa.table({"bytes": [noise.join(part * times for part, times in repeats)]})
    write(ctx, tmp_path / "a.parquet", table)
    assert read(tmp_path / "a.parquet").equals(table)


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
def test_no_column_is_much_larger_than_pyarrow_makes_it(ctx, tmp_path, compression):
    rng, rows = np.random.default_rng(0), 40_000
    words = rng.choice(["final", "ironic", "deposits", "sleep", "above the", "x"], (rows, 8))
    table = mixed_table(rows).append_column("comment", [[" ".join(row) for row in words]])
    table = table.append_column("runs", [np.arange(rows) // 5000])
    table = table.append_column("repeats", [np.repeat(rng.integers(0, 1 << 40, rows // 50), 50)])
    table = table.append_column("skewed", [rng.zipf(1.5, rows) % 3000])
    is_by_nvcomp = ctx.device == "cuda" and compression == "zstd"  # which searches less
    allowed = 1.25 if is_by_nvcomp else 1.1
    for part in (table, nested_table(7000)):
        metadata = write(ctx, tmp_path / "a.parquet", part, compression=compression)
        theirs = pq.read_metadata(by_pyarrow(part, compression=compression))
        pairs = zip(chunks_of(metadata.row_group(0)), chunks_of(theirs.row_group(0)), strict=True)
        for ours, other in pairs:
            limit = allowed * other.total_compressed_size + 600
            assert ours.total_compressed_size <= limit, ours.path_in_schema


def test_a_dictionary_that_lost_returns_if_small_or_for_more_rows(ctx, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_GROUP_BYTES", 1 << 20)
    monkeypatch.setattr(files, "_MAX_GPU_GROUP_BYTES", 1 << 20)
    monkeypatch.setattr(files, "_KERNEL_COPIES", 20)
    unique = pa.table({"x": np.arange(70_000.0)})
    few = pa.table({"x": np.arange(70_000) % 3.0})
    some, longer = (pa.table({"x": np.arange(rows) % 999.0}) for rows in (70_000, 150_000))
    metadata = write(ctx, tmp_path / "a.parquet", unique, few, some, longer)
    coded = [metadata.row_group(i).column(0).has_dictionary_page for i in range(4)]
    assert coded == [False, True, False, True]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, None]),
        pa.array([[1], None]),
        pa.array([[1, None]], pa.list_(pa.field("item", pa.int8(), nullable=False))),
    ],
)
def test_a_null_where_the_schema_allows_none(ctx, tmp_path, column):
    table = pa.Table.from_arrays([column], schema=pa.schema([pa.field("c", column.type, False)]))
    with pytest.raises(ValueError, match="column 'c' has nulls"):
        write(ctx, tmp_path / "a.parquet", table)


def test_a_null_list_of_fixed_size_is_written_only_if_pyarrow_can_read_it(ctx, tmp_path):
    table = pa.table({"pair": pa.array([[1, None], None], pa.list_(pa.int8(), 2))})
    if READS_NULL_FIXED_LISTS:
        write(ctx, tmp_path / "a.parquet", table)
        assert read(tmp_path / "a.parquet").to_pylist() == table.to_pylist()
    else:
        with pytest.raises(ValueError, match="column 'pair' cannot be written"):
            write(ctx, tmp_path / "a.parquet", table)


def test_what_lies_under_a_null_is_not_written(ctx, tmp_path):
    required = pa.field("x", pa.int8(), nullable=False)
    mask = pa.array([False, True])
    structs = pa.StructArray.from_arrays(
        [pa.array([1, None], pa.int8())], fields=[required], mask=mask
    )
    lists = pa.ListArray.from_arrays([0, 1, 3], [5, 100, -100], mask=mask)
    table = pa.table({"struct": structs, "list": lists})
    statistics = write(ctx, tmp_path / "a.parquet", table).row_group(0).column(1).statistics
    assert read(tmp_path / "a.parquet").to_pylist() == table.to_pylist()
    assert (statistics.min, statistics.max) == (5, 5)


def spans_with(ctx, word):
    """Return a list that gets the detail of each span of writing that has some word."""
    details = []

    def watcher(name, detail):
        if name == "write" and word in detail:
            details.append(detail)
        return lambda: None

    ctx.runtime.recorder.watch(watcher)
    return details


@pytest.mark.parametrize(
    "type", [pa.dictionary(pa.int8(), pa.string()), pa.list_(pa.time32("s"))], ids=str
)
def test_other_types_go_through_pyarrow_and_the_profile_says_so(ctx, tmp_path, type):
    table, details = samples.table(0, [pa.int8(), type], 10), spans_with(ctx, "pyarrow")
    metadata = write(ctx, tmp_path / "a.parquet", table, compression="zstd", by="parquet-cpp")
    assert details == [f"through pyarrow: column 'c1' is {type}"]
    assert metadata.row_group(0).column(0).compression == "ZSTD"


def test_small_files_go_through_pyarrow_until_they_add_up(ctx, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "KERNELS_FROM_BYTES", 40_000)
    table, details = samples.numbers(0, 1000), spans_with(ctx, "pyarrow")  # of 32,000 bytes
    named = [(f"{i}.parquet", lambda _: [sm.Table.from_arrow(table, ctx)]) for i in range(12)]
    one_thread = files.WriteOptions(allowance=3 << 20)
    files.write_files(ctx, DiskStagingFolder(tmp_path), table.schema, named, one_thread)
    assert details == ["through pyarrow: a small file"] * 9
    assert all(read(tmp_path / name).equals(table) for name, _ in named)


def test_pyarrow_builds_no_dictionary_for_values_that_are_unique(ctx, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "KERNELS_FROM_BYTES", 1 << 30)
    table = mixed_table(40_000).select(["id", "sparse", "price", "noise", "word", "name"])
    table = table.append_column("pair", pa.FixedSizeListArray.from_arrays(np.arange(80e3), 2))
    group = write(ctx, tmp_path / "a.parquet", table, by="parquet-cpp").row_group(0)
    coded = [chunk.path_in_schema for chunk in chunks_of(group) if chunk.has_dictionary_page]
    assert coded == ["sparse", "word"]


@pytest.mark.parametrize("compression", CODECS)
def test_a_write_needs_no_nvcomp(ctx, tmp_path, monkeypatch, compression):
    monkeypatch.setattr(nvcomp, "_library", lambda: None)
    table = samples.numbers(0, 1000)
    write(ctx, tmp_path / "a.parquet", table, compression=compression)
    assert read(tmp_path / "a.parquet").equals(table)


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "on_host"), [("256MiB", ["ZSTD on the host"]), ("6GiB", [])])
def test_nvcomp_compresses_where_its_scratch_space_fits(tmp_path, budget, on_host):
    if not nvcomp.is_installed():
        pytest.skip("nvCOMP is not installed")
    table = mixed_table(70_000)
    with sm.init(device="cuda", device_memory=budget, host_memory="1GiB") as ctx:
        details = spans_with(ctx, "ZSTD")
        write(ctx, tmp_path / "a.parquet", table, compression="zstd")
    assert sorted(set(details)) == on_host
    assert read(tmp_path / "a.parquet").equals(table)
    for reader in ("duckdb", "polars"):
        assert READERS[reader](tmp_path / "a.parquet").cast(table.schema).equals(table)


@pytest.mark.parametrize("compression", CODECS)
def test_a_table_larger_than_the_budgets_is_written_within_them(tight, tmp_path, compression):
    table = pa.concat_tables([mixed_table(30_000)] * 8)
    sm.from_arrow(table).write_parquet(tmp_path / "out", compression=compression)
    assert pq.read_table(tmp_path / "out").equals(table)
    metadata = pq.read_metadata(tmp_path / "out/part-00000-00000.parquet")
    assert metadata.created_by.startswith("spanmem")
    assert max(tight.stats().peak_device_bytes, tight.stats().peak_host_bytes) <= 16 << 20


def test_a_tensor_is_written_by_the_kernels(ctx, tmp_path):
    rows = np.random.default_rng(0).random((3000, 4, 5), np.float32)
    tensor = sm.DistTensor(rows.shape, "float32")
    tensor[np.arange(3000)] = rows
    tensor.to_parquet(tmp_path / "out")
    path = tmp_path / "out/part-00000-00000.parquet"
    assert pq.read_metadata(path).created_by.startswith("spanmem")
    assert read(path).to_pydict() == {"id": list(range(3000)), "values": rows.tolist()}


def test_an_unknown_codec_is_refused_before_anything_runs(ctx, tmp_path):
    with pytest.raises(ValueError, match="choose 'snappy', 'zstd' or 'none'"):
        sm.from_arrow({"x": [1]}).write_parquet(tmp_path / "out", compression="lz4")
    assert not any(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_gpu_rank_imports_no_numba_to_write(tmp_path):
    program = """if True:
        import sys, numpy, spanmem as sm
        with sm.init(device="cuda", device_memory="1GiB", host_memory="1GiB"):
            sm.from_arrow({"x": numpy.arange(2_000_000)}).shuffle("x", 1).write_parquet(sys.argv[1])
        assert "numba" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "out"], check=True)
    assert pq.read_metadata(tmp_path / "out/part-00000.parquet").created_by.startswith("spanmem")


def test_importing_the_writer_imports_no_numba():
    program = "import sys, spanmem.io.parquet.writer.folder; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("compression", CODECS)
def test_a_full_disk_in_the_middle_of_a_row_group_leaves_nothing(
    ctx, tmp_path, monkeypatch, compression
):
    rows = sm.from_arrow(mixed_table(20_000)).shuffle("id", 4)
    pieces = itertools.count()

    def start_flush(staging, sink):
        if next(pieces) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="is full"):
        patched.setattr(kernel_writer, "_WRITE_BYTES", 4096)
        patched.setattr(DiskStagingFolder, "start_flush", start_flush)
        rows.write_parquet(tmp_path / "out", compression=compression)
    assert not any(tmp_path.iterdir())
    rows.write_parquet(tmp_path / "out", compression=compression)
    assert pq.read_table(tmp_path / "out").sort_by("id").equals(mixed_table(20_000).sort_by("id"))
