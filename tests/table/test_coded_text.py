"""Text that batches store as codes, which must show in nothing but their size."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spanmem as sm
from spanmem.shuffle import compression
from spanmem.table import coded_text, layout
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.ops.checksum import checksum
from spanmem.table.record_batch import RecordBatch
from tests import coded, oracle, samples

TEXT = [
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
    pa.binary(3),
]


def words(seed, rows, distinct, nulls=0.1):
    rng = np.random.default_rng(seed)
    values = [("é" * (n % 5) + str(n)) * (n > 0) for n in rng.integers(0, distinct, rows).tolist()]
    return pa.array(values, pa.string(), rng.random(rows) < nulls)


def as_arrow(batch, schema):
    return sm.Table.from_record_batches(batch.runtime, schema, [batch]).to_arrow()


@pytest.fixture
def no_decoding(monkeypatch):
    """Call this to make decoding an error from then on."""

    def refuse(batch, column):
        raise AssertionError("coded text was decoded")

    return lambda: monkeypatch.setattr(RecordBatch, "_decoded_text", refuse)


@pytest.mark.parametrize("type", TEXT, ids=str)
@pytest.mark.parametrize("nulls", [0, 0.3, 1])
@pytest.mark.parametrize("coding", coded.CODINGS[1:])
def test_every_text_type_comes_back(ctx, type, nulls, coding):
    data = samples.table(1, [type, pa.int32(), type], 350, nulls)
    table = coded.table(ctx, data, coding)
    oracle.assert_same(table.to_arrow(), data)
    oracle.assert_same(sm.Table.from_arrow(samples.DeviceArrayOnly(table)).to_arrow(), data)
    assert table["c2"].type == type
    assert checksum(table.record_batches()) == checksum(sm.Table.from_arrow(data).record_batches())


@pytest.mark.parametrize(("entries", "width"), [(1, 1), (256, 1), (257, 2), (65_537, 4)])
def test_codes_are_as_narrow_as_their_entries_allow(ctx, entries, width):
    data = pa.table({"s": np.arange(entries).astype(str)})
    table = coded.table(ctx, data, "own", batch_rows=entries)
    assert table.nbytes == width * entries
    assert table.to_arrow().equals(data)
    assert sm.from_arrow(table).sort("s").collect().equals(data.sort_by("s"))


def test_equal_entries_make_one_dictionary(ctx):
    entries = pa.array([b"", b"a", b"b", b"c"], pa.large_binary())
    first = coded.coded_column(ctx.runtime, pa.array(["a", "b"]))
    second = coded.coded_column(ctx.runtime, pa.array([b"b"]), entries[1:3])
    other = coded.coded_column(ctx.runtime, pa.array(["ab"]))
    assert first.dictionary(0) is second.dictionary(0) is not other.dictionary(0)
    assert coded_text.entries_on_host(second.dictionary(0)).equals(entries[1:3])
    with pytest.raises(TypeError, match="4 entries take uint8 codes"):
        coded_text.from_codes(ctx.runtime, pa.string(), first.codes(0).with_type(INT32), entries)


@pytest.mark.kernels
@pytest.mark.parametrize("coding", ["shared", "own"])
def test_moving_rows_keeps_them_coded(ctx, coding):
    data = pa.table({"few": words(0, 900, 5), "n": range(900), "many": words(1, 900, 600)})
    whole = coded.table(ctx, data, coding).as_one_batch()
    index = np.random.default_rng(0).integers(0, 900, 2000, np.int32)
    taken = whole.take(FlatColumn.from_array(ctx.runtime, index, INT32))
    for batch, wanted in [
        (whole, data),
        (taken, data.take(index)),
        (whole.slice(7, 50), data[7:57]),
        (whole.select([2, 1, 0]), data.select([2, 1, 0])),
    ]:
        assert batch.is_coded(0) and batch.is_coded(2)
        assert as_arrow(batch, wanted.schema).equals(wanted)


def test_dictionaries_that_are_too_large_together_are_decoded(ctx, monkeypatch):
    monkeypatch.setattr(coded_text, "_MAX_UNITED_BYTES", 1000)
    data = pa.table({"few": words(0, 900, 5), "many": words(1, 900, 600)})
    whole = coded.table(ctx, data, "own").as_one_batch()
    assert whole.is_coded(0) and not whole.is_coded(1)
    assert as_arrow(whole, data.schema).equals(data)


def test_decoding_may_need_wide_offsets(ctx, monkeypatch):
    monkeypatch.setattr(layout, "MAX_NARROW_OFFSET", 1000)
    data = pa.table({"s": words(0, 900, 5)})
    whole = coded.table(ctx, data, "shared").as_one_batch()
    assert whole.column(0).offset_width == 8
    assert as_arrow(whole, data.schema).equals(data)


@pytest.mark.kernels
@pytest.mark.parametrize("nulls", [0, 0.2])
def test_predicates_are_computed_on_the_entries(ctx, no_decoding, nulls):
    values = words(0, 700, 300, nulls)
    column = coded.table(ctx, pa.table({"s": values}), "own", batch_rows=600)["s"]
    no_decoding()
    for found, wanted in [
        (column == "éé2", pc.equal(values, "éé2")),
        (column != "absent", pc.not_equal(values, "absent")),
        (column < "é2", pc.less(values, "é2")),
        (column >= "", pc.greater_equal(values, "")),
        (column == None, pa.nulls(700, pa.bool_())),  # noqa: E711
        (column.like("_é1%"), pc.match_like(values, "_é1%")),
        (column.is_in(["5", "x"]), pc.is_in(values, pa.array(["5", "x"]))),
        (column.is_in(["5", None]), pc.is_in(values, pa.array(["5", None]))),
        (column.is_null(), values.is_null()),
    ]:
        assert found.to_arrow().combine_chunks().equals(wanted)
    hashes = [oracle.fold(0, oracle.digest(value)) for value in values.to_pylist()]
    assert column.hash().to_arrow().to_pylist() == hashes


@pytest.mark.parametrize("coding", coded.CODINGS[1:])
def test_other_functions_decode(ctx, coding):
    a, b = words(0, 300, 9), words(1, 300, 20)
    table = coded.table(ctx, pa.table({"a": a, "b": b}), coding)
    for found, wanted in [
        (table["a"] < table["b"], pc.less(a, b)),
        (table["a"].fill_null("none"), a.fill_null("none")),
        (table["a"].fill_null(table["b"]), pc.coalesce(a, b)),
        (table["a"].cast(pa.large_binary()), a.cast(pa.large_binary())),
    ]:
        assert found.to_arrow().combine_chunks().equals(wanted)


@pytest.mark.parametrize("coding", ["shared", "own"])
def test_operators_take_codes_as_keys(ctx, no_decoding, coding):
    data = pa.table({"a": words(0, 900, 5), "b": words(1, 900, 40), "n": range(900)})
    ds, other = coded.dataset(ctx, data, coding), coded.dataset(ctx, data[:30], coding)
    no_decoding()
    for result in [
        ds.filter(lambda t: t["a"] > "1"),
        ds.group_by("a", "b").agg(total=("n", "sum")),
        ds.distinct(["a", "b"]),
        ds.sort(["b", "a"]),
        ds.shuffle("b", 3),
        ds.join(other, ["a", "b"]),
        ds.join(other, "n"),
    ]:
        tables = list(result.persist().iter_batches())
        assert tables
        for table in tables:
            assert {"a", "b"} <= set(coded.coded_columns(table))


def shuffle(ctx, data, coding, on, partitions):
    """Return each local partition's rows, the columns that stayed coded, and its pieces."""
    with sm.Shuffler(partitions) as shuffler:
        if ctx.rank == 0:
            shuffler.insert(coded.table(ctx, data, coding), on)
        shuffler.finish()
        pieces = {part: list(shuffler.extract(part)) for part in shuffler.local_partitions}
    found = {part: pa.concat_tables(t.to_arrow() for t in own) for part, own in pieces.items()}
    tables = [table for own in pieces.values() for table in own if len(table)]
    return found, set.intersection(*(set(coded.coded_columns(t)) for t in tables)), len(tables)


@pytest.mark.parametrize("coding", coded.CODINGS)
@pytest.mark.parametrize("partitions", [7, 300])
def test_partitions_do_not_depend_on_the_coding(session, coding, partitions):
    data = pa.table({"a": words(0, 700, 5), "b": words(1, 700, 400), "n": range(700)})
    found, stayed, _ = zip(*session.run(shuffle, data, coding, ["b", "a"], partitions), strict=True)
    oracle.assert_partitioned(oracle.merged(found), data, ["b", "a"], partitions)
    if coding in ("shared", "own"):
        assert all(names == {"a", "b"} for names in stayed)


@pytest.mark.parametrize("coding", ["own", "mixed"])
def test_changing_dictionaries_do_not_cut_a_partition_into_many_pieces(ctx, coding):
    data = pa.table({"few": words(0, 6000, 150), "rising": np.arange(6000).astype(str)})
    found, _, pieces = shuffle(ctx, data, coding, ["few"], 1)
    assert found[0].equals(data)
    assert pieces < 20  # of the 60 batches


@pytest.mark.kernels
@pytest.mark.parametrize("coding", coded.CODINGS[1:])
def test_codes_are_compressed(ctx, monkeypatch, coding):
    monkeypatch.setattr(compression.ChunkCompressor, "_is_under_memory_pressure", lambda _: True)
    monkeypatch.setattr(compression, "MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(compression, "MIN_COLUMN_BUFFER_BYTES", 0)
    data = pa.table({"a": words(0, 900, 5), "b": words(1, 900, 200), "n": range(900)})
    found, _, _ = shuffle(ctx, data, coding, ["b"], 1)
    assert found[0].equals(data)
    assert ctx.stats().compressed_from_bytes


def test_text_that_decodes_to_more_than_the_budgets(tight):
    """One entry is long and the rest are short, so their mean says nothing about the rows."""
    runtime, rows = tight.runtime, 300_000
    entries = pa.array([b"%03d" % n for n in range(200)] + [b"z" * 250], pa.large_binary())
    codes = FlatColumn.from_array(runtime, np.full(rows, 200, np.uint8), pa.uint8())
    text = coded_text.from_codes(runtime, pa.string(), codes, entries)
    numbers = FlatColumn.from_array(runtime, np.arange(rows, dtype=np.int32), INT32)
    batch = RecordBatch.from_columns(runtime, rows, [text, numbers])
    schema = pa.schema({"s": pa.string(), "n": INT32})
    assert batch.nbytes > 250 * rows

    table = sm.Table.from_record_batches(runtime, schema, [batch])
    lengths = (pc.binary_length(part["s"]) for part in table.arrow_batches(lending=False))
    assert sum(pc.sum(part).as_py() for part in lengths) == 250 * rows

    with sm.Shuffler(2) as shuffler:
        shuffler.insert(sm.Table.from_record_batches(runtime, schema, batch.slices()), "n")
        shuffler.finish()
        pieces = [piece for part in range(2) for piece in shuffler.extract(part)]
    equal = ((piece["s"] == piece["s"]).to_arrow() for piece in pieces)
    assert sum(pc.sum(flags).as_py() for flags in equal) == rows

    ds = sm.from_arrow(table).group_by().agg(least=("s", "min"), count=("s", "count"))
    assert ds.collect().to_pylist() == [{"least": "z" * 250, "count": rows}]


def test_coded_rows_spill_and_come_back(tight):
    data = pa.table({"s": words(0, 50_000, 9), "n": np.random.default_rng(0).random(50_000)})
    table = coded.table(tight, data, "shared", batch_rows=50_000)
    with sm.Shuffler(4) as shuffler:
        for _ in range(100):
            shuffler.insert(table, "n")
        shuffler.finish()
        matches = 0
        for piece in (piece for part in range(4) for piece in shuffler.extract(part)):
            assert coded.coded_columns(piece) == ["s"]
            matches += pc.sum(pc.equal(piece["s"].to_arrow(), "5")).as_py()
    assert matches == 100 * pc.sum(pc.equal(data["s"], "5")).as_py()
    assert tight.stats().spilled_to_disk_bytes
