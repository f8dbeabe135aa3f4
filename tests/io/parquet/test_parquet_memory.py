"""Wide tables and large pages: what decoding holds, and how its work grows."""

import cProfile
import json
import pstats
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from spanmem.io.opening import open_parquet
from spanmem.io.parquet.reader import arrow_decoder, large_pages, row_groups
from spanmem.io.scan import reading
from spanmem.memory.buffer import Tier
from tests import oracle, samples
from tests.io.parquet.kernels import kernels_from
from tests.io.sources import read_all, tables_of

MiB = 1 << 20
BOTH_DECODERS = pytest.mark.parametrize("decoder", ["pyarrow", "kernels"], indirect=True)


@pytest.fixture(autouse=True)
def decoder(request):
    """pyarrow decodes, unless a test asks for the kernels, which leave it what is too large."""
    with kernels_from(0 if getattr(request, "param", None) == "kernels" else 1 << 40):
        yield


def wide(columns, rows):
    rng = np.random.default_rng(0)
    words = pa.array([f"word {i}" for i in range(50)])
    kinds = (
        lambda: pa.array(rng.integers(0, 100, rows)),
        lambda: pa.array(rng.random(rows), mask=rng.random(rows) < 0.1),
        lambda: words.take(rng.integers(0, 50, rows)),
    )
    return pa.table({f"c{i}": kinds[i % 3]() for i in range(columns)})


def texts(rows, nbytes):
    """Each is unlike the others, half noise and half repeats."""
    rng = np.random.default_rng(0)
    return [rng.bytes(nbytes // 4).hex() + "ab" * (nbytes // 4) for _ in range(rows)]


def python_calls(function, monkeypatch):
    """Count the calls that a function makes, with those on the threads that it starts."""
    profiles, run = [cProfile.Profile()], threading.Thread.run

    def profiled(thread):
        profiles.append(profile := cProfile.Profile())
        profile.runcall(run, thread)

    with monkeypatch.context() as patch:
        if sys.version_info < (3, 12):  # since then, one profile sees all threads
            patch.setattr(threading.Thread, "run", profiled)
        profiles[0].runcall(function)
    return pstats.Stats(*profiles).total_calls


def decoded_sizes(monkeypatch):
    """Return a list that receives the bytes of each batch that pyarrow decodes."""
    sizes, decode = [], arrow_decoder.ArrowDecoder.decode

    def measured(*arguments):
        return (sizes.append(record.nbytes) or record for record in decode(*arguments))

    monkeypatch.setattr(arrow_decoder.ArrowDecoder, "decode", measured)
    return sizes


@pytest.fixture
def bands(monkeypatch):
    """The number of bands in each run of row groups that was read in bands."""
    counts, join = [], row_groups.join_bands
    monkeypatch.setattr(row_groups, "join_bands", lambda *a: counts.append(len(a[0])) or join(*a))
    return counts


@pytest.fixture
def large(monkeypatch):
    """The pages of each column chunk that our decoder of large pages was given."""
    chunks, decode = [], large_pages.decode
    monkeypatch.setattr(large_pages, "decode", lambda *a: chunks.append(a[1]) or decode(*a))
    return chunks


@pytest.mark.slow
@BOTH_DECODERS
def test_python_calls_grow_linearly_with_the_columns(tight, tmp_path, monkeypatch):
    calls = {}
    for columns in (3000, 750, 3000):  # the first loads the kernels
        pq.write_table(wide(columns, 2000), path := tmp_path / "a.parquet")
        calls[columns] = python_calls(
            lambda: [len(table) for table in tables_of(tight, open_parquet(path))], monkeypatch
        )
    assert calls[3000] < 8 * calls[750], calls  # 4 is linear, and 16 the square


@pytest.mark.slow
@BOTH_DECODERS
@pytest.mark.parametrize("group_rows", [300, 3000])
def test_a_wide_table_is_read_in_bands(tight, tmp_path, bands, group_rows):
    data = wide(400, 3000)
    pq.write_table(data, tmp_path / "a.parquet", group_rows)
    assert read_all(tight, open_parquet(tmp_path)).equals(data)
    assert max(bands) > 1 and tight.stats().peak_host_bytes <= 16 * MiB


@BOTH_DECODERS
def test_bands_with_a_filter_folders_and_another_order(tight, tmp_path, bands):
    data = wide(150, 3000)
    for part in range(2):
        (tmp_path / f"p={part}").mkdir()
        pq.write_table(data, tmp_path / f"p={part}/a.parquet")
    names = [*data.column_names[:70:-1], "p", *data.column_names[1:70]]
    parts = [data.append_column("p", pa.repeat(part, len(data))) for part in range(2)]
    for test in ((pc.field("c0") > 60) & (pc.field("c1") < 0.7), pc.field("c0") * 2 == 101):
        found = read_all(tight, open_parquet(tmp_path, names, test))
        assert found.equals(pa.concat_tables(parts).filter(test).select(names).cast(found.schema))
    assert len(bands) == 4


@pytest.mark.slow
@BOTH_DECODERS
def test_wide_files_that_differ_are_united(tight, tmp_path, bands):
    """The second file has its columns backwards, lacks a whole band, and has narrower types."""
    first = wide(150, 3000)
    second = first.drop_columns(first.column_names[30:100])
    types = {pa.int64(): pa.int16(), pa.string(): pa.large_string()}
    second = second.cast(pa.schema(f.with_type(types.get(f.type, f.type)) for f in second.schema))
    pq.write_table(first, tmp_path / "a.parquet", 1000)
    pq.write_table(second.select(second.column_names[::-1]), tmp_path / "b.parquet", 1000)
    wanted = pa.concat_tables([first, second], promote_options="permissive")
    for test in (None, pc.field("c0") > 50, pc.field("c31").is_null()):
        found = read_all(tight, open_parquet(tmp_path, filter=test))
        assert found.equals((wanted if test is None else wanted.filter(test)).cast(found.schema))
    assert len(bands) >= 6


@BOTH_DECODERS
def test_nested_dictionaries_in_a_file_beside_plain_text(ctx, tmp_path):
    plain = pa.table({"d": [["a"], ["b"], ["c"]]})
    coded = pa.array(plain["d"].to_pylist(), pa.list_(pa.dictionary(pa.int32(), pa.string())))
    pq.write_table(plain, tmp_path / "a.parquet")
    pq.write_table(pa.table({"d": coded}), tmp_path / "b.parquet", row_group_size=1)
    assert read_all(ctx, open_parquet(tmp_path)).to_pylist() == 2 * plain.to_pylist()


def test_every_type_passes_through_bands(tight, tmp_path, bands, monkeypatch):
    monkeypatch.setattr(arrow_decoder, "_LEAF_READER_BYTES", 3 * MiB)
    monkeypatch.setattr(reading, "batch_bytes_within", lambda *_: 8 << 10)
    text = pa.string()
    types = [pa.bool_(), pa.int8(), pa.decimal128(20, 2), pa.string_view(), pa.binary(3), pa.null()]
    types += [pa.list_(pa.list_(text)), pa.struct({"a": text, "b": pa.list_(pa.int16(), 2)})]
    types += [pa.map_(pa.int32(), text), pa.dictionary(pa.int32(), text), pa.uuid()]
    pq.write_table(samples.table(0, types, 400, 0), path := tmp_path / "a.parquet")
    assert oracle.rows_of(read_all(tight, open_parquet(path))) == oracle.rows_of(
        pq.read_table(path)
    )
    assert bands[0] > 8


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "data_page_version": "2.0"},
        {"compression": "snappy", "data_page_version": "2.0", "use_dictionary": False},
        {"compression": "none", "write_page_checksum": True},
        {"compression": "gzip", "compression_level": 1},
        {"compression": "lz4", "row_group_size": 700},
    ],
    ids=lambda options: "-".join(map(str, options.values())) or "default",
)
@BOTH_DECODERS
def test_long_texts_in_large_pages(tight, tmp_path, large, options):
    values = texts(1500, 10_000)
    values[5:900:7] = [None] * len(values[5:900:7])
    values[100:140] = [values[3]] * 20 + [""] * 20
    data = pa.table({"row": range(1500), "text": values, "bytes": pa.array(values[::-1], "binary")})
    pq.write_table(data, tmp_path / "a.parquet", **options)
    assert read_all(tight, open_parquet(tmp_path)).equals(data)
    assert len(large) >= 2


@pytest.mark.parametrize("writer", ["duckdb", "polars"])
@BOTH_DECODERS
def test_long_texts_from_other_writers(tight, tmp_path, writer):
    data = pa.table({"text": [None] * 30_000 + texts(600, 20_000) + ["short"] * 30_000})
    library, path = pytest.importorskip(writer), str(tmp_path / "a.parquet")
    library.from_arrow(data).write_parquet(path)
    assert read_all(tight, open_parquet(path)).cast(data.schema).equals(data)


@BOTH_DECODERS
def test_pages_of_nulls_beside_a_large_page(tight, tmp_path, large):
    data = pa.table({"text": [None] * 2048 + texts(1024, 10_000) + [None] * 2048})
    pq.write_table(data, tmp_path / "a.parquet", max_rows_per_page=1024)
    assert read_all(tight, open_parquet(tmp_path)).equals(data) and large


@BOTH_DECODERS
def test_a_long_column_of_categories_is_not_taken_for_a_large_page(tight, tmp_path, bands):
    codes = np.random.default_rng(0).integers(0, 1000, 3_000_000, np.int32)
    data = pa.table({"c": pa.DictionaryArray.from_arrays(codes, list(map(str, range(1000))))})
    pq.write_table(data, tmp_path / "a.parquet", len(data))
    assert read_all(tight, open_parquet(tmp_path)).equals(data) and not bands


@BOTH_DECODERS
def test_a_filter_on_long_texts_that_are_never_null(tight, tmp_path, large):
    schema = pa.schema([("row", pa.int64()), pa.field("text", pa.string(), nullable=False)])
    data = pa.table([range(1100), texts(1100, 10_000)], schema)
    pq.write_table(data, tmp_path / "a.parquet")
    test = pc.starts_with(pc.field("text"), "a")
    assert read_all(tight, open_parquet(tmp_path, filter=test)).equals(data.filter(test))
    assert large


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
@BOTH_DECODERS
def test_a_page_beyond_the_budget_shows_in_the_statistics(tight, tmp_path, nested):
    values = texts(1000, 30_000)
    data = pa.table({"text": [{"body": value} for value in values] if nested else values})
    pq.write_table(data, tmp_path / "a.parquet")
    assert read_all(tight, open_parquet(tmp_path)).equals(data)
    copies = 2.6 if nested else 1  # pyarrow's: as stored, decompressed, and its dictionary
    assert 30e6 < tight.stats().peak_host_bytes < 30e6 * copies + 20 * MiB


def test_a_page_that_fits_the_budget_is_reserved_from_it(tight, tmp_path, monkeypatch):
    pq.write_table(
        pa.table({"text": texts(1000, 4000)}), tmp_path / "a.parquet", compression="zstd"
    )
    pool, charged, read = tight.runtime.memory.pools[Tier.HOST], [], large_pages._read
    monkeypatch.setattr(
        large_pages, "_read", lambda *a: charged.append(pool.charged_bytes) or read(*a)
    )
    assert sum(map(len, tables_of(tight, open_parquet(tmp_path)))) == 1000
    assert min(charged) > 4e6 + 2 * MiB and tight.stats().peak_host_bytes <= 16 * MiB


@pytest.mark.parametrize("nested", [False, True])
def test_batches_follow_rows_that_grow_a_thousandfold(tight, tmp_path, monkeypatch, nested):
    values = ["x"] * 100_000 + texts(2000, 10_000)
    data = pa.table({"text": [[value] for value in values] if nested else values})
    options = {"use_dictionary": False, "write_batch_size": 16, "data_page_size": 200_000}
    pq.write_table(data, tmp_path / "a.parquet", **options)
    sizes = decoded_sizes(monkeypatch)
    assert read_all(tight, open_parquet(tmp_path)).equals(data)
    assert max(sizes) < 2 * MiB and len(sizes) < 50


def test_a_large_dictionary_does_not_swell_a_batch(ctx, tmp_path, monkeypatch):
    """Its 10 MB fit the budget, and its codes stand for 300 MB."""
    entries = pa.array(texts(1000, 10_000))
    column = pa.DictionaryArray.from_arrays(np.arange(30_000, dtype=np.int32) % 1000, entries)
    options = {"store_schema": False, "dictionary_pagesize_limit": 1 << 30}
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", **options)
    sizes = decoded_sizes(monkeypatch)
    assert sum(map(len, tables_of(ctx, open_parquet(tmp_path)))) == 30_000
    assert sum(sizes) > 300e6 and max(sizes) < 32 * MiB


@BOTH_DECODERS
def test_an_error_in_a_band_leaves_no_thread_waiting(tight, tmp_path):
    for name in "ab":
        data = pa.table({"text": texts(1000, 8000)})
        pq.write_table(data, tmp_path / f"{name}.parquet")
    source = open_parquet(tmp_path, filter=pc.field("text").cast(pa.int8()) > 0)
    for _ in range(2):
        with pytest.raises(pa.ArrowInvalid, match="Failed to parse"):
            read_all(tight, source)


_MEASURE = """
import json, sys, spanmem as sm
def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
with sm.init(device="cpu", host_memory="16MiB") as ctx:
    rows = sum(len(table) for table in sm.read_parquet(sys.argv[1]).iter_batches())
    before = peak()
    rows = sum(len(table) for table in sm.read_parquet(sys.argv[2]).iter_batches())
    print(json.dumps([rows, peak() - before]))
"""


@pytest.mark.slow
def test_only_one_large_page_is_resident(tmp_path):
    """Two columns in two files, each with a dictionary of 51 MB and then a plain page of 40."""
    (folder := tmp_path / "large").mkdir()
    values = pa.array(texts(1824, 50_000))
    pq.write_table(pa.table({"a": values, "b": values}), folder / "0.parquet")
    (folder / "1.parquet").hardlink_to(folder / "0.parquet")
    pq.write_table(pa.table({"a": values[:200], "b": values[:200]}), tmp_path / "small.parquet")
    command = [sys.executable, "-c", _MEASURE, tmp_path / "small.parquet", folder]
    rows, growth = json.loads(subprocess.check_output(command))
    assert rows == 2 * 1824 and growth < 70e6
