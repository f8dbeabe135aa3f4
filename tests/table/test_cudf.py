"""Tables to and from the real pylibcudf and cuDF."""

import gc

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm

pytestmark = pytest.mark.gpu

ROWS = 5000
NUMBERS = np.arange(ROWS)
WORDS = pa.array([f"word {i}" * (i % 4) for i in range(ROWS)])


def with_nulls(values, every):
    return values.take(pa.array(NUMBERS, mask=NUMBERS % every == 1))


COLUMNS = {
    "int64": pa.array(NUMBERS),
    "int8": with_nulls(pa.array(NUMBERS % 100, pa.int8()), 3),
    "uint32": with_nulls(pa.array(NUMBERS, pa.uint32()), 5),
    "float32": with_nulls(pa.array(NUMBERS.astype(np.float32) / 4), 7),
    "float64": pa.array(NUMBERS / 8),
    "bool": with_nulls(pa.array(NUMBERS % 3 == 0), 11),
    "string": with_nulls(WORDS, 13),
    "date": with_nulls(pa.array(NUMBERS, pa.int32()).cast(pa.date32()), 4),
    "timestamp": with_nulls(pa.array(NUMBERS).cast(pa.timestamp("us")), 6),
    "duration": pa.array(NUMBERS).cast(pa.duration("ms")),
    "decimal": with_nulls(pa.array(NUMBERS).cast(pa.decimal128(38, 2)), 9),
    "list": with_nulls(pa.array([list(range(i % 5)) for i in range(ROWS)]), 8),
    "list of strings": pa.array([[f"{i}", None][: i % 3] for i in range(ROWS)]),
    "struct": pa.StructArray.from_arrays([with_nulls(pa.array(NUMBERS), 3), WORDS], ["n", "s"]),
    "dictionary": with_nulls(pa.array([f"c{i % 7}" for i in range(ROWS)]), 5).dictionary_encode(),
}
TABLE = pa.table(COLUMNS)
ROW_RANGES = [(0, ROWS), (0, 100), (37, 4001)]


def values_of(table):
    """Give each column as a list. libcudf keeps no names, so a struct becomes its fields."""
    found = []
    for column in table.columns:
        fields = column.flatten() if pa.types.is_struct(column.type) else [column]
        found += [field.to_pylist() for field in fields]
    return found


@pytest.fixture
def plc():
    """pylibcudf, allocating from a pool, so that what it frees is soon used again."""
    pylibcudf, rmm = pytest.importorskip("pylibcudf"), pytest.importorskip("rmm")
    before = rmm.mr.get_current_device_resource()
    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=16 << 20)
    rmm.mr.set_current_device_resource(pool)
    yield pylibcudf
    rmm.mr.set_current_device_resource(before)


@pytest.fixture
def cudf(plc, monkeypatch):
    # cuDF imports a Numba extension that still asks NumPy for this name.
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    return pytest.importorskip("cudf")


@pytest.fixture
def gpu(plc):
    with sm.init(device="cuda", device_memory="64MiB", host_memory="64MiB") as ctx:
        yield ctx


def overwrite_freed_memory(ctx):
    """Fill what is free in RMM's pool and in ours with other bytes."""
    import cupy
    import rmm

    gc.collect()
    ctx.runtime.memory.collect()
    sizes = [size for size in (1 << 18, 1 << 15, 1 << 12, 256) for _ in range(60)]
    theirs = [rmm.DeviceBuffer.to_device(b"\xff" * size) for size in sizes]
    ours = [sm.from_arrow({"x": cupy.full(size, 255, np.uint8)}) for size in sizes]
    cupy.cuda.runtime.deviceSynchronize()
    del theirs, ours


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(("start", "stop"), ROW_RANGES)
def test_a_table_outlives_the_pylibcudf_table_that_it_came_from(gpu, plc, name, start, stop):
    data = TABLE.select(["int64", name] if name != "int64" else [name])
    (source,) = plc.copying.slice(plc.Table.from_arrow(data), [start, stop])
    table = sm.Table.from_arrow(source)
    del source
    overwrite_freed_memory(gpu)
    assert values_of(table.to_arrow()) == values_of(data[start:stop])


def test_empty_tables_come_and_go(gpu, plc):
    data = TABLE.select(["int8", "bool", "string"])[:0]
    table = sm.Table.from_arrow(plc.Table.from_arrow(data))
    assert (len(table), table.schema.types) == (0, data.schema.types)
    assert plc.Table.from_arrow(table).shape() == (0, 3)


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("rows_a_batch", [ROWS, 777])
def test_a_pylibcudf_table_outlives_the_table_that_it_came_from(gpu, plc, name, rows_a_batch):
    data = TABLE.select([name])[37:]
    with sm.Table.from_arrow(data.to_reader(rows_a_batch)) as table:
        theirs = plc.Table.from_arrow(table)
    overwrite_freed_memory(gpu)
    assert values_of(theirs.to_arrow()) == values_of(data)


def test_pylibcudfs_columns_are_not_copied_and_are_given_back(gpu, plc):
    import rmm

    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    rmm.mr.set_current_device_resource(counted)
    source = plc.Table.from_arrow(TABLE.select(["int64"]))
    address = source.columns()[0].data().ptr
    table = sm.Table.from_arrow(source)
    del source
    assert table[table.column_names[0]].values.data.ptr == address
    assert counted.allocation_counts.current_bytes >= 8 * ROWS
    table.close()
    gpu.runtime.memory.trim()
    assert counted.allocation_counts.current_bytes == 0


def test_a_pylibcudf_table_larger_than_the_budget_spills(gpu, plc):
    data = pa.table({"a": np.arange(10_000_000), "b": -np.arange(10_000_000)})
    table = sm.Table.from_arrow(plc.Table.from_arrow(data))
    overwrite_freed_memory(gpu)
    assert table.to_arrow().columns == data.columns


def test_a_cudf_frame_is_queried_and_comes_back(cudf, gpu):
    data = TABLE.select(["int64", "int8", "float64", "bool", "string", "timestamp", "list"])
    frame = cudf.DataFrame.from_arrow(data)
    ds = sm.from_arrow(frame)
    del frame
    overwrite_freed_memory(gpu)
    wanted = data.sort_by([("int64", "descending")])
    (table,) = ds.sort("int64", descending=True).iter_batches(ROWS)
    plc = pytest.importorskip("pylibcudf")
    back = cudf.DataFrame.from_pylibcudf(plc.Table.from_arrow(table), {"columns": ds.schema.names})
    table.close()
    overwrite_freed_memory(gpu)
    assert back.to_arrow().to_pydict() == wanted.to_pydict()


def test_a_slice_of_a_cudf_frame_keeps_its_rows(cudf, gpu):
    data = TABLE.select(["int8", "string", "bool"])
    frame = cudf.DataFrame.from_arrow(data).iloc[37:4001].reset_index(drop=True)
    for source in (frame, frame.to_pylibcudf()[0]):
        assert values_of(sm.Table.from_arrow(source).to_arrow()) == values_of(data[37:4001])
