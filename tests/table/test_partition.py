import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.table.kernels.partition import cuda
from tests import oracle, samples


def shuffled(data, on, partitions):
    with sm.Shuffler(partitions) as shuffler:
        shuffler.insert(sm.Table.from_arrow(data), on)
        shuffler.finish()
        return oracle.drain(shuffler)


def homes(values, type, partitions=1000):
    data = pa.table({"k": pa.array(values, type) if type else values, "row": range(len(values))})
    found = {
        row: p for p, t in shuffled(data, "k", partitions).items() for row in t["row"].to_pylist()
    }
    return [found[row] for row in range(len(values))]


@pytest.mark.parametrize("type", samples.FLAT, ids=str)
def test_every_flat_type_is_a_key(ctx, type):
    for nulls in (0, 0.2):
        data = samples.table(3, [type, pa.int32()], 300, nulls)
        oracle.assert_partitioned(shuffled(data, "c0", 7), data, ["c0"], 7)


@pytest.mark.parametrize("type", samples.NESTED, ids=str)
def test_every_nested_type_is_a_payload(ctx, type):
    data = samples.table(4, [pa.int64(), type], 300)
    oracle.assert_partitioned(shuffled(data, "c0", 5), data, ["c0"], 5)


@pytest.mark.slow
@settings(max_examples=50)
@given(
    keys=st.lists(samples.flat_types(), min_size=1, max_size=3),
    payloads=st.lists(samples.any_types(), max_size=3),
    lengths=st.lists(st.sampled_from([0, 1, 33, 200]), min_size=1, max_size=3),
    partitions=st.sampled_from([1, 2, 31, 300]),
)
def test_any_table_is_partitioned_stably(ctx, keys, payloads, lengths, partitions):
    chunks = [samples.table(i, keys + payloads, n, i % 2 * 0.3) for i, n in enumerate(lengths)]
    data = pa.concat_tables(chunks)
    on = data.column_names[: len(keys)]
    oracle.assert_partitioned(shuffled(data, on, partitions), data, on, partitions)


@pytest.mark.kernels
@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
@pytest.mark.parametrize(("rows", "partitions"), [(4095, 1), (4096, 3), (4097, 256), (20_011, 33)])
def test_rows_keep_their_order_across_tiles(ctx, monkeypatch, rows, partitions, wide):
    if wide:
        monkeypatch.setattr(cuda, "NARROW_BELOW", 0)
    types = [pa.int64(), pa.bool_(), pa.int16(), pa.float32(), pa.decimal128(30, 2)]
    types += [pa.decimal256(60, 0), pa.string(), pa.list_(pa.string()), pa.list_(pa.int32())]
    data = samples.table(rows, types, rows)
    oracle.assert_partitioned(shuffled(data, "c0", partitions), data, ["c0"], partitions)


@pytest.mark.kernels
def test_a_few_very_long_rows(ctx):
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(size) for size in (3_000_001, 0, 5, 1_200_000, 77_777)]
    vectors = pa.FixedSizeListArray.from_arrays(rng.random(5 * 200_000, np.float32), 200_000)
    data = pa.table({"k": range(5), "blob": blobs, "vector": vectors})
    places = oracle.partitions_of_integers(range(5), 2)
    for partition, part in shuffled(data, "k", 2).items():
        assert part.equals(data.filter(places == partition))


def test_the_hash_is_pinned(ctx):
    """These are in docs/formats.md. Stored outputs depend on them."""
    assert homes([0, 1, -1, 2**40, None], pa.int64()) == [883, 893, 867, 495, 553]
    assert homes(["", "a", "spanmem", "eight by", "naïve café"], pa.string()) == [
        14,
        606,
        834,
        336,
        756,
    ]
    assert homes([1.5, float("nan"), -0.0], pa.float64()) == [533, 527, 883]


def test_a_partition_depends_on_the_value_alone(ctx):
    small = list(range(100))
    wanted = homes(small, pa.int64(), 64)
    for type in (pa.int8(), pa.uint16(), pa.int32(), pa.uint64(), pa.decimal128(9, 0)):
        assert homes(small, type, 64) == wanted
    assert homes([*small, None], pa.int64(), 64)[:-1] == wanted
    words = [f"word {i}" * (i % 4) for i in small]
    wanted = homes(words, pa.string(), 64)
    for type in (pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())):
        assert homes(words, type, 64) == wanted


def test_zeros_are_one_key_and_so_are_nans(ctx):
    other_nan = struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000123))[0]
    zero, minus_zero, nan, second_nan, null = homes(
        [0.0, -0.0, np.nan, other_nan, None], pa.float64()
    )
    assert (zero, nan) == (minus_zero, second_nan)
    assert len({zero, nan, null}) == 3


def test_chunks_with_different_dictionaries_agree(ctx):
    chunks = [pa.DictionaryArray.from_arrays([0, 0, 1], list(words)) for words in ("ab", "ba")]
    parts = shuffled(pa.table({"k": pa.chunked_array(chunks)}), "k", 64).values()
    assert sorted(part["k"].to_pylist() for part in parts if len(part)) == [["a"] * 3, ["b"] * 3]


def test_bad_keys_are_named(ctx):
    data = pa.table([[1], [[2]], [3], [4]], ["n", "nested", "twice", "twice"])
    with sm.Shuffler(2) as shuffler:
        with pytest.raises(KeyError, match="no column 'x' in the table; it has n, nested"):
            shuffler.insert(data, "x")
        with pytest.raises(TypeError, match="'nested' cannot be a key"):
            shuffler.insert(data, ["n", "nested"])
        with pytest.raises(KeyError, match="2 columns in the table are named 'twice'"):
            shuffler.insert(data, "twice")
        with pytest.raises(ValueError, match="no key"):
            shuffler.insert(data, [])


@pytest.mark.kernels
def test_a_bucket_is_sorted_into_a_thousand_slots(ctx):
    """With 256,000 partitions each bucket holds 1,000, the first of them partitions 0 to 999."""
    keys = np.arange(3_000_000)
    places = oracle.partitions_of_integers(keys, 256_000)
    keys, places = keys[places < 1000], places[places < 1000]
    data = pa.table({"k": keys, "s": keys.astype(str)})
    with sm.Shuffler(256_000) as shuffler:
        shuffler.insert(data, "k")
        shuffler.finish()
        for partition in range(0, 1000, 37):
            (piece,) = shuffler.extract(partition)
            assert piece.to_arrow().equals(data.filter(places == partition))


@pytest.mark.kernels
def test_all_types_at_once_from_device_memory(ctx):
    chunks = [samples.table(i, samples.FLAT + samples.NESTED, 37, i * 0.2) for i in range(2)]
    on = chunks[0].column_names[: len(samples.FLAT)]
    with sm.Shuffler(3) as shuffler:
        for chunk in chunks:
            shuffler.insert(samples.DeviceArrayOnly(sm.Table.from_arrow(chunk)), on)
        shuffler.finish()
        oracle.assert_partitioned(oracle.drain(shuffler), pa.concat_tables(chunks), on, 3)
