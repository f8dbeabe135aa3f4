"""Offsets have 32 bits, and 64 in a batch that outgrows those. The limit is lowered here."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spanmem as sm
from spanmem.shuffle import compression
from spanmem.table import layout
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.kernels import codec
from spanmem.table.ops.checksum import checksum
from spanmem.table.ops.split import split_rows
from tests import oracle, samples

LIMIT = 1000
TYPES = [
    pa.string(),
    pa.large_binary(),
    pa.string_view(),
    pa.binary(3),
    pa.list_(pa.string()),
    pa.large_list(pa.int16()),
    pa.list_view(pa.list_(pa.int64(), 2)),
]


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(layout, "MAX_NARROW_OFFSET", LIMIT)


def offset_widths(batch):
    """Return the widths that a batch's offsets have, after checking that each is enough."""
    is_offsets = batch.layout.is_offsets > 0
    widths = batch.widths[is_offsets]
    items = batch.counts[batch.layout.child_levels[is_offsets]]
    assert (widths[items > LIMIT] == 8).all()
    return set(widths.tolist())


def as_arrow(batch, schema):
    return sm.Table.from_record_batches(batch.runtime, schema, [batch]).to_arrow()


def chunked(types, lengths):
    return pa.concat_tables(samples.table(i, types, rows) for i, rows in enumerate(lengths))


@pytest.mark.kernels
@pytest.mark.parametrize("type", TYPES, ids=str)
@pytest.mark.parametrize("lengths", [[1500], [31] * 40, [7, 1500, 9]], ids=["one", "many", "mixed"])
def test_imports_and_concatenation_widen_offsets(ctx, type, lengths):
    data = chunked([type], lengths)
    table = sm.Table.from_arrow(data)
    for batch in table.record_batches():
        assert batch.rows > 100 or offset_widths(batch) == {4}
    whole = table.as_one_batch()
    assert 8 in offset_widths(whole)
    assert as_arrow(whole, data.schema).equals(data)
    assert checksum([whole]) == checksum(table.record_batches())

    parts = split_rows(whole, [0, 3, 700, len(data)])
    assert pa.concat_tables(as_arrow(part, data.schema) for part in parts).equals(data)


def test_the_limit_itself_is_narrow(ctx):
    for length, width in ((LIMIT, 4), (LIMIT + 1, 8)):
        halves = pa.chunked_array([["x" * 400], ["y" * (length - 400)]])
        for column in (halves, halves.combine_chunks()):
            batch = sm.Table.from_arrow({"s": column}).as_one_batch()
            assert offset_widths(batch) == offset_widths(batch.take(range(2))) == {width}


@pytest.mark.kernels
@pytest.mark.parametrize("type", TYPES, ids=str)
@pytest.mark.parametrize(("rows", "taken"), [(20, 5000), (1500, 5000), (1500, 20)])
def test_a_gather_has_the_width_that_its_result_needs(ctx, type, rows, taken):
    data = samples.table(1, [type], rows)
    index = np.random.default_rng(0).integers(0, rows, taken, np.int32)
    batch = sm.Table.from_arrow(data).as_one_batch()
    result = batch.take(FlatColumn.from_array(ctx.runtime, index, INT32))
    assert max(offset_widths(result)) == (8 if taken > LIMIT else 4)
    values = data["c0"].to_pylist()
    assert as_arrow(result, data.schema)["c0"].to_pylist() == [values[row] for row in index]


@pytest.mark.kernels
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])
@pytest.mark.parametrize("lengths", [[5000], [31] * 12, [7, 1500, 9]], ids=["one", "many", "mixed"])
def test_a_shuffle_takes_both_widths(ctx, monkeypatch, compress, lengths):
    if compress:
        monkeypatch.setattr(compression.ChunkCompressor, "_is_under_memory_pressure", lambda _: 1)
        monkeypatch.setattr(compression, "MIN_BATCH_BYTES", 1)
        monkeypatch.setattr(compression, "MIN_COLUMN_BUFFER_BYTES", 0)
        monkeypatch.setattr(codec, "_pays", lambda plain, coded: True)
    data = chunked(TYPES, lengths)
    with sm.Shuffler(3) as shuffler:
        shuffler.insert(data, "c0")
        shuffler.finish()
        tables = {partition: list(shuffler.extract(partition)) for partition in range(3)}
    for (table,) in tables.values():
        assert 8 in offset_widths(table.as_one_batch())
    parts = {partition: table.to_arrow() for partition, (table,) in tables.items()}
    oracle.assert_partitioned(parts, data, ["c0"], 3)
    assert bool(ctx.stats().compressed_from_bytes) == compress


def test_keys_and_operands_may_differ_in_width(ctx):
    words = pa.array([f"word {i % 300}" for i in range(2000)])
    long = pa.table({"k": words, "row": range(2000)})
    short = pa.table({"k": words[:40], "other": range(40)})
    ds = sm.from_arrow(long)

    joined = ds.join(sm.from_arrow(short), "k").collect()
    assert joined.sort_by("row").equals(long.join(short, "k", join_type="inner").sort_by("row"))
    assert ds.sort("k").collect().equals(long.sort_by("k"))
    assert ds.distinct("k").count() == 300

    wide = sm.Table.from_arrow(long)["k"]
    shifted = pa.chunked_array([words[i : i + 50] for i in reversed(range(0, 2000, 50))])
    narrow = sm.Table.from_arrow({"k": shifted})["k"]
    assert (wide < narrow).to_arrow().equals(pc.less(words, shifted))
    assert (wide == "word 7").to_arrow().equals(pc.equal(long["k"], "word 7"))
    assert wide.like("%d 1_").to_arrow().equals(pc.match_like(long["k"], "%d 1_"))
