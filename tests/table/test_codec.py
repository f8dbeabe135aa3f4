"""Compression, through shuffles that think themselves short of memory."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.config import Settings
from spanmem.memory.budgets import Budgets
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.shuffle import compression
from spanmem.shuffle.chunk import ShuffleChunk
from spanmem.table.kernels import codec
from spanmem.table.ops.pack import concat_pieces, pack_batches
from spanmem.table.pieces import PLAIN, SEGMENT_VALUES, PackedPieces
from tests import oracle, samples


@pytest.fixture
def eager(ctx, monkeypatch):
    """Compress every column buffer that can be, however small."""
    monkeypatch.setattr(compression.ChunkCompressor, "_is_under_memory_pressure", lambda self: True)
    monkeypatch.setattr(compression, "MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(compression, "MIN_COLUMN_BUFFER_BYTES", 0)
    monkeypatch.setattr(codec, "_pays", lambda plain, coded: True)
    return ctx


def compressed(runtime, data):
    table = sm.Table.from_arrow(data)
    batch = pack_batches(table.record_batches())
    chunk = ShuffleChunk.of_batch(batch, 0, 0)
    plain = PackedPieces(table.layout, [chunk.buffer], np.zeros(1, int), chunk.counts, chunk.widths)
    return codec.compress(runtime, plain, np.ones(len(batch.widths), bool), [0, 1])


def restored(runtime, pieces, schema):
    rows = {name: getattr(pieces, name)[None] for name in ("widths", "bits", "bases")}
    pieces = PackedPieces(
        pieces.physical_layout, pieces.buffers, pieces.starts, pieces.counts, **rows
    )
    batch = concat_pieces(runtime, pieces, ())
    return sm.Table.from_record_batches(runtime, schema, [batch]).to_arrow()


def integers(type, values):
    words = b"".join(v.to_bytes(type.byte_width, "little", signed=True) for v in values)
    return pa.Array.from_buffers(type, len(values), [None, pa.py_buffer(words)])


@settings(max_examples=60)
@given(
    payloads=st.lists(samples.any_types(), max_size=3),
    lengths=st.lists(st.sampled_from([1, 33, 200]), min_size=1, max_size=3),
    partitions=st.sampled_from([1, 2, 7, 300]),
)
def test_any_table_comes_back(eager, payloads, lengths, partitions):
    types = [pa.date32(), *payloads]
    chunks = [samples.table(i, types, n, i % 2 * 0.3) for i, n in enumerate(lengths)]
    data, before = pa.concat_tables(chunks), eager.stats().compressed_from_bytes
    with sm.Shuffler(partitions) as shuffler:
        shuffler.insert(data, "c0")
        shuffler.finish()
        oracle.assert_partitioned(oracle.drain(shuffler), data, ["c0"], partitions)
    assert eager.stats().compressed_from_bytes > before


@pytest.mark.kernels
@pytest.mark.parametrize(
    "type",
    [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.decimal128(38), pa.decimal256(76)],
    ids=str,
)
def test_every_number_of_bits_at_both_ends_of_the_range(eager, type):
    rng, size = np.random.default_rng(0), min(8 * type.byte_width, 64)
    columns, wanted = {}, []
    for bits in range(size + 1):
        for base in (-(2 ** (size - 1)), 2 ** (size - 1) - 2**bits):
            values = [0, 2**bits - 1, *rng.integers(0, 2**bits, 70, np.uint64).tolist()]
            columns[f"{bits} {base}"] = integers(type, [base + value for value in values])
        fits = bits <= min(6 * type.byte_width, 56)
        wanted += [bits if fits else PLAIN] * (len(columns) - len(wanted))
    data = pa.table(columns)
    pieces = compressed(eager.runtime, data)
    assert pieces.bits[1::2].tolist() == wanted
    assert restored(eager.runtime, pieces, data.schema).equals(data)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "rows", [2047, 2049, SEGMENT_VALUES - 1, SEGMENT_VALUES, 2 * SEGMENT_VALUES + 77]
)
def test_across_tiles_and_spans(eager, rows):
    rng = np.random.default_rng(rows)
    words = np.array(["", "A", "AB", "ABC" * 9])
    data = pa.table(
        {f"{bits} bits": rng.integers(0, 2**bits, rows) - 5 for bits in (0, 1, 13, 31, 33, 47)}
        | {"text": words[rng.integers(0, 4, rows)], "even": ["xy"] * rows}
        | {"nulls": pa.array(rng.integers(0, 9, rows), mask=rng.random(rows) < 0.5)}
    )
    pieces = compressed(eager.runtime, data)
    assert restored(eager.runtime, pieces, data.schema).equals(data)


@pytest.mark.parametrize("type", [pa.decimal128(38), pa.decimal256(76)], ids=str)
@pytest.mark.parametrize("odd", [2**63, 2**64, -(2**64), -(2**63) - 1, 2**120])
def test_a_decimal_beyond_a_word_stays_plain(eager, type, odd):
    low = (odd + 2**63) % 2**64 - 2**63
    data = pa.table({"d": integers(type, [low] * 3000 + [odd])})
    pieces = compressed(eager.runtime, data)
    assert pieces.bits[1] == PLAIN
    assert restored(eager.runtime, pieces, data.schema).equals(data)


def test_what_lies_under_nulls_does_not_widen_the_frame(eager):
    times = pa.array(np.array([0, 10**18 + 7, 0, 10**18] * 50), mask=np.array([True, False] * 100))
    data = pa.table({"t": times, "none": pa.nulls(200, pa.int32())})
    pieces = compressed(eager.runtime, data)
    assert pieces.bits.tolist() == [1, 3, 0, 0]
    assert restored(eager.runtime, pieces, data.schema).equals(data)


def test_the_bytes_are_as_documented_and_the_cpu_reads_them(eager):
    data = pa.table({"n": pa.array([105, 100, 107, 102]), "s": ["a", "bcd", "", "ab"]})
    pieces = compressed(eager.runtime, data)
    stored = buffer_access.to_host_array(eager.runtime, pieces.buffers[0], lending=False)
    assert stored[:2].tolist() == [0b11_000_101, 0b010_1]
    assert stored[32:40].tolist() == [0] * 8
    assert stored[48:50].tolist() == [0b00_11_01_00, 0b10]
    assert stored[64:66].tolist() == [0b11_10_01_00, 0b01_00]
    cpu = Runtime(Budgets(0, 16 << 20), None, Settings().spill_dir)
    there = PackedPieces(**vars_of(pieces) | {"buffers": [buffer_access.copy_in(cpu, stored)]})
    assert restored(cpu, there, data.schema).equals(data)


def vars_of(pieces):
    return {name: getattr(pieces, name) for name in PackedPieces.__dataclass_fields__}


def orders(first, rows):
    rng = np.random.default_rng(first)
    prices = pa.array(rng.integers(0, 10**6, rows)).cast(pa.decimal128(21, 2))
    return pa.table(
        {
            "k": np.arange(first, first + rows),
            "price": prices,
            "day": pa.array(rng.integers(8000, 11000, rows, np.int32)).cast(pa.date32()),
            "mode": pa.array(["AIR", "RAIL", "SHIP"]).take(rng.integers(0, 3, rows)),
            "noise": rng.random(rows),
        }
    )


def check_shuffle(chunks, partitions=8):
    whole = pa.concat_tables(chunks)
    homes = oracle.partitions_of_integers(whole["k"], partitions)
    with sm.Shuffler(partitions) as shuffler:
        for chunk in chunks:
            shuffler.insert(chunk, "k")
        shuffler.finish()
        for partition, found in oracle.drain(shuffler).items():
            assert found.equals(whole.filter(homes == partition))


@pytest.mark.slow
def test_less_is_spilled_and_comes_back_from_every_tier(device, tmp_path):
    chunks, stats = [orders(i << 15, 1 << 15) for i in range(80)], {}
    small = {"device_memory": "16MiB", "host_memory": "16MiB", "spill_dir": tmp_path}
    for compress in (False, True):
        with sm.init(device=device, compress=compress, **small) as ctx:
            check_shuffle(chunks)
            stats[compress] = ctx.stats()
    assert stats[False].compressed_from_bytes == 0
    assert 0 < stats[True].spilled_to_disk_bytes < stats[False].spilled_to_disk_bytes / 2.5
    assert stats[True].compressed_to_bytes < stats[True].compressed_from_bytes / 2.5


def test_nothing_is_compressed_while_there_is_room(ctx):
    check_shuffle([orders(0, 100_000)])
    assert ctx.stats().compressed_from_bytes == 0


def test_random_rows_are_only_sampled_and_a_change_is_noticed(tight):
    noise = [samples.numbers(i, 1 << 15, 2) for i in range(40)]
    check_shuffle(noise)
    assert "compress" not in tight.stats().seconds
    plain = [pa.table({"k": np.arange(1 << 15), "v1": np.zeros(1 << 15, int)})] * 20
    check_shuffle(noise + plain + noise[:3] + plain[:1])
    assert 0 < tight.stats().compressed_to_bytes < tight.stats().compressed_from_bytes / 4


def test_a_value_that_the_sample_missed_is_kept(tight):
    chunks = [orders(i << 15, 1 << 15) for i in range(12)]
    for i, chunk in enumerate(chunks):
        prices = chunk["price"].to_pylist()
        prices[-1 - i] = Decimal(10) ** 18 * (-1) ** i
        chunks[i] = chunk.set_column(1, "price", pa.array(prices, chunk["price"].type))
    check_shuffle(chunks)
    assert tight.stats().compressed_from_bytes > 0
