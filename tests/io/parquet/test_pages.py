"""Our own decoding and encoding of Parquet's pages, against pyarrow's."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.pages import decoding, header, interface, snappy
from spanmem.io.parquet.pages.columns import flat_columns
from spanmem.io.parquet.reader import source as parquet_reader
from spanmem.io.parquet.writer.encodings import WRITER_OPTIONS
from spanmem.io.parquet.writer.flat_writer import FlatParquetWriter
from spanmem.table.layout import as_large
from tests import oracle, samples
from tests.io.sources import read_all, tables_of

LEFT_TO_PYARROW = (
    *("null", "halffloat", "decimal256", "month_day", "fixed_size"),
    *("extension", "dictionary", "run_end"),
)
TYPES = [t for t in samples.FLAT if not str(t).startswith(LEFT_TO_PYARROW)]
TYPES += [pa.decimal128(p, 1) for p in (2, 9, 10, 18, 19, 30)] + [pa.timestamp("ns")]


def decoded(data, names=None, max_bytes=1 << 30):
    source = pa.BufferReader(data)
    metadata = pq.read_metadata(source)
    columns = flat_columns(metadata, names or metadata.schema.to_arrow_schema().names)
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    return columns and decoding.decode(source, groups, columns, max_bytes)


def encoded(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue()


def assert_as_pyarrow(found, data):
    wanted = pq.ParquetFile(pa.BufferReader(data)).read(found.schema.names)
    found.validate(full=True)
    assert found.schema.types == [as_large(t) or t for t in wanted.schema.types]
    assert oracle.rows_of(found) == oracle.rows_of(wanted)


@settings(max_examples=150)
@given(
    types=st.lists(st.sampled_from(TYPES), min_size=1, max_size=4),
    rows=st.sampled_from([1, 9, 130, 700]),
    nulls=st.sampled_from([0, 0.3, 1]),
    required=st.booleans(),
    encoding=st.sampled_from(["codes", "overflowing codes", "plain", "deltas"]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["snappy", "none"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "row_group_size": st.sampled_from([100, 1000]),
            "max_rows_per_page": st.sampled_from([50, 1000]),
            "write_page_checksum": st.booleans(),
            "store_decimal_as_integer": st.booleans(),
        }
    ),
)
def test_every_type_and_encoding(types, rows, nulls, required, encoding, options):
    table = samples.table(rows, types, rows, nulls)
    if required and not nulls:
        table = table.cast(pa.schema(field.with_nullable(False) for field in table.schema))
    if encoding == "overflowing codes":
        options |= {"dictionary_pagesize_limit": 64, "write_batch_size": 16}
    elif encoding != "codes":
        stored = pq.read_metadata(pa.BufferReader(encoded(table, **options))).schema
        whole = [leaf.path for leaf in stored if leaf.physical_type in ("INT32", "INT64")]
        deltas = dict.fromkeys(whole if encoding == "deltas" else [], "DELTA_BINARY_PACKED")
        options |= {"use_dictionary": False, "column_encoding": deltas}
    data = encoded(table, **options)
    assert_as_pyarrow(decoded(data), data)


def test_public_files(public_data):
    taken = 0
    for path in sorted((public_data / "parquet-testing").glob("*.parquet")):
        data = path.read_bytes()
        for name in pq.read_schema(path).names[:20] if pq.read_metadata(path).num_rows else ():
            if (found := decoded(data, [name])) is not None:
                assert_as_pyarrow(found, data)
                taken += 1
    assert taken > 100


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_duckdbs_files(version, tmp_path):
    rows = "select i, i % 7 as small, (i / 8)::decimal(12, 3) as price, 'text ' || i % 9 as word"
    rows += ", nullif(i % 3 = 0, i % 5 = 0) as flag from range(20000) t(i)"
    duckdb = pytest.importorskip("duckdb")
    duckdb.sql(f"copy ({rows}) to '{tmp_path}/a.parquet' (parquet_version {version})")
    data = (tmp_path / "a.parquet").read_bytes()
    assert_as_pyarrow(decoded(data), data)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.array([[1]]), {}),
        (pa.array([{"x": 1}]), {}),
        (pa.array(["a"]).dictionary_encode(), {}),
        (pa.array([1], pa.timestamp("ns")), {"use_deprecated_int96_timestamps": True}),
        (pa.array([1]), {"compression": "zstd"}),
        (pa.array([1.0]), {"use_dictionary": False, "use_byte_stream_split": True}),
    ],
)
def test_the_rest_is_left_to_pyarrow(column, options):
    assert decoded(encoded(pa.table({"c": column}), **options)) is None


def test_text_that_swells_beyond_the_allowance_is_left_too():
    data = encoded(pa.table({"s": ["x" * 5000] * 2000}))
    assert decoded(data, max_bytes=9_000_000) is None
    assert len(decoded(data, max_bytes=11_000_000)) == 2000


def slack(data):
    return np.frombuffer(bytes(data) + bytes(interface.SLACK_BYTES), np.uint8).copy()


@given(st.lists(st.tuples(st.binary(max_size=300), st.integers(1, 400)), max_size=6))
def test_snappy_and_the_checksum(repeats):
    text = b"".join(part * times for part, times in repeats)
    packed = pa.compress(text, "snappy")
    source, target = slack(packed), slack(bytes(len(text)))
    at, first = source.ctypes.data, target.ctypes.data
    assert snappy.decompress(at, at + len(packed), first, len(text))
    assert target[: len(text)].tobytes() == text
    assert header.crc32(first, first + len(text)) == zlib.crc32(text)
    assert not snappy.decompress(at, at + len(packed) - 1, first, len(text))


@given(st.lists(st.tuples(st.binary(max_size=300), st.integers(1, 700)), max_size=6), st.booleans())
def test_what_we_compress_pyarrow_decompresses(repeats, noisy):
    noise = np.random.default_rng(0).bytes(70_000 * noisy)
    checked_compression(noise.join(part * times for part, times in repeats))


def test_we_compress_about_as_well_as_pyarrow():
    words = np.random.default_rng(0).choice([b"final ", b"ironic ", b"deposits ", b"x"], 50_000)
    for text in (b"".join(words), bytes(50_000), *map(bytes, range(60, 140))):
        assert len(checked_compression(text)) <= 1.05 * len(pa.compress(text, "snappy")) + 2


def checked_compression(text):
    source, target = slack(text), slack(bytes(interface.max_compressed_bytes(len(text))))
    table = slack(bytes(interface.SNAPPY_TABLE_BYTES))
    first, at = source.ctypes.data, target.ctypes.data
    nbytes = snappy.compress(first, first + len(text), at, table.ctypes.data) - at
    assert pa.decompress(target[:nbytes], len(text), "snappy", asbytes=True) == text
    return target[:nbytes]


def written(table, encoding=None, rows=1 << 20):
    """``encoding`` is for the columns that can have it."""
    stored = pq.read_metadata(pa.BufferReader(encoded(table[:0], **WRITER_OPTIONS))).schema
    able = [c.path for c in stored if encoding == "PLAIN" or c.physical_type[:3] == "INT"]
    options = {"use_dictionary": False, "column_encoding": dict.fromkeys(able, encoding)}
    sink = pa.BufferOutputStream()
    with FlatParquetWriter.open(
        sink, table.schema, WRITER_OPTIONS | (options if encoding else {})
    ) as writer:
        large = pa.schema(f.with_type(as_large(f.type) or f.type) for f in table.schema)
        writer.write_table(table.cast(large), rows)
    return sink.getvalue()


def assert_read_back(data, table):
    found = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    assert found.schema_arrow.equals(pq.read_schema(pa.BufferReader(encoded(table[:0]))), True)
    assert oracle.rows_of(found.read()) == oracle.rows_of(table)
    assert_as_pyarrow(decoded(data), data)
    start = 0
    for group in map(found.metadata.row_group, range(found.num_row_groups)):
        own = encoded(table[start : start + group.num_rows], **WRITER_OPTIONS)
        theirs, start = pq.read_metadata(pa.BufferReader(own)).row_group(0), start + group.num_rows
        for i in range(table.num_columns):
            assert facts(group.column(i).statistics) == facts(theirs.column(i).statistics)


def facts(statistics):
    extremes = statistics.has_min_max and (statistics.min_raw, statistics.max_raw)
    return statistics.null_count, repr(extremes)


WRITTEN = [t for t in TYPES if t != pa.time32("s") and getattr(t, "precision", 0) <= 18]


@settings(max_examples=150)
@given(
    types=st.lists(st.sampled_from(WRITTEN), min_size=1, max_size=4),
    rows=st.sampled_from([1, 9, 34, 130, 700]),
    nulls=st.sampled_from([0, 0.3, 1]),
    required=st.booleans(),
    encoding=st.sampled_from([None, "PLAIN", "DELTA_BINARY_PACKED"]),
    group=st.sampled_from([40, 1000]),
)
def test_pyarrow_reads_what_we_write(types, rows, nulls, required, encoding, group):
    table = samples.table(rows, types, rows, nulls)
    if required and not nulls:
        table = table.cast(pa.schema(field.with_nullable(False) for field in table.schema))
    assert_read_back(written(table, encoding, group), table)


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BINARY_PACKED"])
def test_many_pages_and_long_texts_for_other_readers(encoding, tmp_path):
    rng, rows = np.random.default_rng(0), interface.MAX_ENTRIES + 1000
    wide = rng.integers(-(2**63), 2**63, rows)
    texts = ["", "a", "a\0", "seven 7", "eight  8", "eight  9", "the same end", "The same end"]
    long = ["x"] * rows
    long[70_000:70_003] = ["y" * 3_000_000, "z" * 700_000, "w" * 700_000]
    table = pa.table(
        {
            "wide": wide,
            "wrapping": pa.array(wide.astype(np.int32), mask=wide % 3 == 0),
            "late": pa.array(wide % 1000, mask=np.arange(rows) < 100_000),
            "words": pa.array(texts).take(wide % len(texts)),
            "unique": wide.astype(str),
            "long": long,
            "flag": pa.array(wide % 2 == 0, mask=wide % 7 == 0),
        }
    )
    (path := tmp_path / "a.parquet").write_bytes(written(table, encoding))
    assert pq.read_table(path, page_checksum_verification=True).equals(table)
    assert not pq.read_metadata(path).row_group(0).column(5).statistics.has_min_max
    duckdb, polars = map(pytest.importorskip, ("duckdb", "polars"))
    for other in (duckdb.read_parquet(str(path)), polars.read_parquet(path)):
        assert pa.table(other).cast(table.schema).equals(table)


@pytest.mark.parametrize(
    "type",
    [pa.timestamp("s"), pa.date64(), pa.decimal128(19), pa.list_(pa.int8()), pa.null(), pa.uuid()],
    ids=str,
)
def test_types_that_pyarrow_must_write(type):
    sink = pa.BufferOutputStream()
    assert (
        FlatParquetWriter.open(sink, pa.schema({"c": type}), WRITER_OPTIONS) is None
        and sink.tell() == 0
    )


def test_a_null_in_a_column_that_is_not_nullable():
    schema = pa.schema([pa.field("c", pa.int8(), nullable=False)])
    with pytest.raises(ValueError, match="column 'c' has nulls"):
        FlatParquetWriter.open(pa.BufferOutputStream(), schema, WRITER_OPTIONS).write_table(
            pa.table({"c": [None]}), 1
        )


def test_a_snappy_copy_with_a_four_byte_distance():
    source, target = slack(b"\x07\x04ab\x13\x02\0\0\0"), slack(bytes(7))
    assert snappy.decompress(source.ctypes.data, source.ctypes.data + 9, target.ctypes.data, 7)
    assert target[:7].tobytes() == b"abababa"


@pytest.mark.slow
@pytest.mark.parametrize(("compression", "version"), [("none", "1.0"), ("snappy", "2.0")])
def test_a_changed_byte_is_refused_or_read_as_pyarrow_reads_it(compression, version):
    types = [pa.int64(), pa.int32(), pa.binary(), pa.binary(), pa.bool_(), pa.decimal128(30, 1)]
    options = {"use_dictionary": ["c1", "c2"], "column_encoding": {"c0": "DELTA_BINARY_PACKED"}}
    options |= {"compression": compression, "data_page_version": version, "write_statistics": False}
    whole = np.frombuffer(encoded(samples.table(0, types, 20), **options), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for at in range(4, len(whole) - 8 - int(whole[-8:-4].view(np.int32)[0])):
        data = whole.copy()
        data[at] ^= 1 << rng.integers(8)
        if (found := decoded(pa.py_buffer(data))) is None:
            refused += 1
            continue
        try:
            wanted = pq.ParquetFile(pa.BufferReader(data)).read()
        except (OSError, pa.ArrowInvalid):
            continue  # it checks some fields that change no value
        assert pa.table(found).cast(wanted.schema).equals(wanted), at
    assert refused > 100


@pytest.fixture
def eager(monkeypatch):
    """Gives what our kernels made of each run of row groups."""
    made, decode = [], decoding.decode
    monkeypatch.setattr(parquet_reader, "OWN_KERNELS_FROM_BYTES", 0)
    monkeypatch.setattr(decoding, "decode", lambda *a: made.append(r := decode(*a)) or r)
    return made


def test_a_read_with_a_filter_folders_and_a_file_that_is_left(ctx, eager, tmp_path):
    data = samples.table(0, [pa.int32(), pa.string_view(), pa.decimal128(12, 2)], 3000)
    for part, compression in enumerate(["snappy", "zstd"]):
        (tmp_path / f"p={part}").mkdir()
        pq.write_table(data, tmp_path / f"p={part}/a.parquet", 700, compression=compression)
    source = open_parquet(tmp_path, filter=pa.compute.field("c0") > 0).select(["c2", "p", "c1"])
    kept = [row for row in data.to_pylist() if (row["c0"] or 0) > 0]
    wanted = [{"c2": row["c2"], "p": p, "c1": row["c1"]} for p in (0, 1) for row in kept]
    assert read_all(ctx, source).to_pylist() == wanted
    assert sorted(record is None for record in eager) == [False, True]


def test_a_wrong_checksum_is_an_error(ctx, eager, tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    data = bytearray(encoded(samples.numbers(0, 1000), **options))
    data[2000] ^= 1
    (tmp_path / "a.parquet").write_bytes(data)
    with pytest.raises(sm.DamagedData, match=r"a\.parquet"):
        read_all(ctx, open_parquet(tmp_path))
    assert eager == [None]


def test_a_row_group_beyond_the_allowance_is_streamed(tight, eager, tmp_path):
    pq.write_table(samples.numbers(0, 500_000), tmp_path / "a.parquet")
    assert sum(map(len, tables_of(tight, open_parquet(tmp_path)))) == 500_000
    assert set(eager) == {None}
