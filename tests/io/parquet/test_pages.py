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
