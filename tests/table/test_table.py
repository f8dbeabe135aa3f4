import gc
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.table.interop import c_data
from tests import oracle, samples
from tests.samples import DeviceArrayOnly


def on_host(values):
    return values.get() if hasattr(values, "get") else values


@pytest.mark.parametrize("type", samples.FLAT + samples.NESTED, ids=str)
def test_every_type_round_trips_through_every_arrow_interface(ctx, type):
    for rows, nulls in [(0, 0.2), (1, 1.0), (70, 0.0), (70, 0.3)]:
        data = samples.table(rows, [type], rows, nulls)
        table = sm.Table.from_arrow(data)
        assert (table.num_rows, table.device) == (rows, ctx.device)
        oracle.assert_same(table.to_arrow(), data)
        oracle.assert_same(pa.RecordBatchReader.from_stream(table).read_all(), data)
        oracle.assert_same(sm.Table.from_arrow(DeviceArrayOnly(table)).to_arrow(), data)
        assert oracle.rows_of(pa.table([table["c0"].to_arrow()], ["c0"])) == oracle.rows_of(data)


@settings(max_examples=60)
@given(st.lists(samples.any_types(), min_size=1, max_size=4), st.integers(0, 99))
def test_any_nesting_returns(ctx, types, seed):
    data = pa.concat_tables(samples.table(seed + i, types, 9 * i + seed % 7) for i in range(3))
    oracle.assert_same(sm.Table.from_arrow(data).to_arrow(), data)


def test_pyarrow_reads_our_device_array_on_a_cpu():
    data = samples.table(1, samples.FLAT + samples.NESTED, 40)
    with sm.init(device="cpu"):
        record = pa.record_batch(DeviceArrayOnly(sm.Table.from_arrow(data)))
    oracle.assert_same(pa.table(record), data)


def test_batches_with_different_dictionaries_and_masks_export_as_one_array(ctx):
    data = pa.concat_tables(
        pa.table({"d": pa.array(words).dictionary_encode(), "n": numbers})
        for words, numbers in [(["a", "b"], [1, 2]), (["c", "a"], [None, 4])]
    )
    for part in (data, data.select(["n"])):
        back = sm.Table.from_arrow(DeviceArrayOnly(sm.Table.from_arrow(part)))
        oracle.assert_same(back.to_arrow(), part)


@pytest.mark.gpu
def test_a_device_array_points_at_device_memory_and_holds_it():
    import cupy

    with sm.init(device="cuda", device_memory="64MiB"):
        source = cupy.arange(1000, dtype="int32")
        _, capsule = sm.Table.from_arrow({"x": source}).__arrow_c_device_array__()
        struct = c_data.open_capsule(capsule)
        assert (struct.device_type, struct.device_id) == (2, source.device.id)
        assert struct.sync_event[0]
        column = struct.array.children[0].contents
        assert (column.length, column.buffers[1]) == (1000, source.data.ptr)


def test_other_libraries_tables_come_and_go(ctx):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    wanted = {"n": [1, 2, 3], "s": ["a", None, "a long string, not inline"]}
    data = pa.table(wanted)
    batch = data.to_batches()[0]
    others = [data.to_pandas(), polars.from_arrow(data), duckdb.from_arrow(data), batch, wanted]
    for other in [*others, batch.to_struct_array(), data.to_reader(), sm.Table.from_arrow(data)]:
        assert sm.Table.from_arrow(other).to_arrow().to_pydict() == wanted
    ours = sm.Table.from_arrow(data)
    assert polars.DataFrame(ours).to_dict(as_series=False) == wanted
    assert duckdb.from_arrow(ours).aggregate("sum(n), count(s)").fetchall() == [(6, 2)]


def test_arrays_on_the_device_are_not_copied(ctx):
    xp = np if ctx.device == "cpu" else pytest.importorskip("cupy")
    x = xp.arange(1000)
    table = sm.Table.from_arrow({"x": x, "odd": x % 2 == 1, "strided": xp.arange(2000.0)[::2]})
    assert xp.shares_memory(table["x"].values, x)
    assert table.to_arrow()[:2].to_pydict() == {"x": [0, 1], "odd": [0, 1], "strided": [0, 2]}
    with pytest.raises(ValueError, match=r"1,?000"):
        sm.Table.from_arrow({"x": x, "short": x[1:]})


def test_torch_tensors_are_columns(ctx):
    torch = pytest.importorskip("torch")
    x = torch.arange(100, dtype=torch.float32, device=ctx.device)
    values = sm.Table.from_arrow({"x": x})["x"].values
    assert torch.from_dlpack(values.copy()).equal(x)
    assert (values.ctypes.data if ctx.device == "cpu" else values.data.ptr) == x.data_ptr()


def test_values_refuses_to_lose_meaning(ctx):
    data = {"n": [1, None], "d": [Decimal("1.5")] * 2, "s": ["a", "b"], "b": [True, False]}
    table = sm.Table.from_arrow(data)
    assert on_host(table["b"].values).tolist() == [True, False]
    with pytest.raises(ValueError, match="'n' has nulls"):
        _ = table["n"].values
    for name in "ds":
        with pytest.raises(TypeError, match=f"column '{name}' is"):
            _ = table[name].values


def test_values_joins_chunks_and_outlives_its_table(ctx):
    table = sm.Table.from_arrow(pa.table({"x": pa.chunked_array([[1, 2], [], [3]], pa.uint16())}))
    values = table["x"].values
    table.close()
    assert (values.dtype, on_host(values).tolist()) == (np.uint16, [1, 2, 3])
    with pytest.raises(ValueError, match="closed"):
        table.to_arrow()


def test_a_table_larger_than_both_budgets_spills(tight):
    data = samples.numbers(0, 2_000_000).append_column("s", [np.arange(2_000_000).astype(str)])
    assert sm.Table.from_arrow(data).to_arrow().equals(data)
    stats = tight.stats()
    assert stats.spilled_to_disk_bytes > 0
    assert max(stats.peak_device_bytes, stats.peak_host_bytes) <= 16 << 20


def test_a_dictionary_larger_than_the_budget_is_cut_down_for_each_batch(tight):
    words = pa.array([f"{i:0100}" for i in range(300_000)])
    codes = pa.array(np.arange(300_000)[::-1], mask=np.arange(300_000) % 9 == 0)
    data = pa.table({"d": pa.DictionaryArray.from_arrays(codes, words)})
    back = sm.Table.from_arrow(data).to_arrow()
    assert back.schema == data.schema
    assert back["d"].cast(pa.string()).equals(data["d"].cast(pa.string()))


def test_unused_categories_are_kept(ctx):
    column = pa.DictionaryArray.from_arrays([2], ["low", "mid", "high"], ordered=True)
    assert sm.Table.from_arrow({"c": column}).to_arrow()["c"].chunk(0).equals(column)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_memory_is_released_without_waiting_for_the_cycle_collector(ctx, no_collector):
    def shuffled():
        with sm.Shuffler(2000) as s:
            s.insert(samples.table(0, [pa.null(), *samples.FLAT, *samples.NESTED], 500), "c0")
            s.finish()
            return next(s.extract(oracle.partition_of([None], 2000))).to_arrow()

    shuffled()  # compiling kernels leaves cycles of its own
    gc.collect()
    before = pa.total_allocated_bytes()
    column = shuffled()["c40"]
    assert len(column.to_pylist()) == 500
    del column
    ctx.runtime.memory.trim()
    assert pa.total_allocated_bytes() == before
    assert [pool.used_bytes for pool in ctx.runtime.memory.pools.values()] in ([0], [0, 0])


def test_bad_arguments_name_the_remedy(ctx):
    table = sm.Table.from_arrow({"user_id": [1], "ts": [2]})
    with pytest.raises(KeyError, match="no column 'user' in the table; it has user_id, ts"):
        table["user"]
    with pytest.raises(TypeError, match="cannot make a table of a list"):
        sm.Table.from_arrow([1, 2])
    with pytest.raises(TypeError, match=r"ctx\.state"):
        pickle.dumps(table)


def test_empty_buffers_can_spill(tight):
    for _ in range(2):
        assert len(sm.Table.from_arrow({"k": np.arange(5_000_000)})) == 5_000_000
    table = sm.Table.from_arrow({"n": pa.nulls(3)})
    tight.memory.reserve(1.0).close()
    tight.memory.reserve(1.0, "host").close()
    assert table.to_arrow() == pa.table({"n": pa.nulls(3)})


def test_a_borrowed_column_keeps_no_other_alive(ctx):
    before = pa.total_allocated_bytes()
    table = sm.Table.from_arrow({"k": [1], "s": pa.array(["x" * 9_000_000], pa.string_view())})
    assert pa.total_allocated_bytes() < before + 1000 < table.nbytes


def test_a_masked_array_keeps_its_mask(ctx):
    table = sm.Table.from_arrow({"m": np.ma.array([1, 2, 3], mask=[0, 1, 0])})
    assert table["m"].to_arrow().to_pylist() == [1, None, 3]


def test_an_ordered_dictionary_is_never_cut_down(tight):
    words = pa.array([f"{i:0100}" for i in range(15_000)][::-1])
    column = pa.DictionaryArray.from_arrays([9, 3], words, ordered=True)
    assert sm.Table.from_arrow({"d": column}).to_arrow()["d"].chunk(0).equals(column)
