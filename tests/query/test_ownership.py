"""A dataset's rows change with nothing that the caller later writes."""

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm

ROWS = 300_000  # too many to be copied merely to be joined to others


def numpy_array(ctx):
    values = np.zeros(ROWS, np.int64)
    return values, lambda: {"x": values}


def device_array(ctx):
    values = (np if ctx.device == "cpu" else pytest.importorskip("cupy")).zeros(ROWS, np.int64)
    return values, lambda: {"x": values}


def torch_tensor(ctx):
    torch = pytest.importorskip("torch")
    values = torch.zeros(ROWS, dtype=torch.int64, device=ctx.device)
    return values, lambda: {"x": values}


def pandas_frame(ctx):
    values, pandas = np.zeros(ROWS, np.int64), pytest.importorskip("pandas")
    return values, lambda: pandas.DataFrame({"x": values}, copy=False)


def spanmem_table(ctx):
    values, columns = device_array(ctx)
    return values, lambda: sm.Table.from_arrow(columns())


def seen(table):
    return np.unique(table["x"].to_numpy()).tolist()


@pytest.mark.parametrize(
    "source", [numpy_array, device_array, torch_tensor, pandas_frame, spanmem_table]
)
def test_refilling_an_array_changes_nothing_made_from_it(ctx, source):
    values, data = source(ctx)
    one_row, rows = sm.from_arrow({"i": [0]}), sm.from_arrow({"i": np.arange(ROWS)})
    schema = pa.schema({"x": pa.int64()})
    datasets, tables = [], []
    with sm.Shuffler(3) as shuffler, sm.Shuffler(1) as by_key:
        for step in range(3):
            values[:] = step
            datasets += [
                sm.from_arrow(data()),
                sm.from_arrow(data()).persist(),
                one_row.map_batches(lambda t: data(), schema).persist(),
                rows.with_columns(x=lambda t: values[: len(t)]).persist(),
            ]
            tables.append(sm.from_arrow(data()).collect())
            shuffler.insert_parts({step: data()})
            by_key.insert(data(), "x")
        values[:] = -1
        shuffler.finish()
        by_key.finish()
        parts = [pa.concat_tables(t.to_arrow() for t in shuffler.extract(p)) for p in range(3)]
        assert seen(pa.concat_tables(t.to_arrow() for t in by_key.extract(0))) == [0, 1, 2]
    assert [seen(ds.collect()) for ds in datasets] == [[0]] * 4 + [[1]] * 4 + [[2]] * 4
    assert list(map(seen, tables)) == list(map(seen, parts)) == [[0], [1], [2]]


def test_a_stream_may_refill_one_array_for_each_batch(ctx):
    values = np.zeros(1000, np.int64)

    def batches():
        for step in range(3):
            values[:] = step
            yield pa.record_batch({"x": values})

    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())
    assert seen(sm.from_arrow(stream).collect()) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_writing_to_the_values_of_a_batch_leaves_the_dataset_alone(ctx):
    torch = pytest.importorskip("torch")
    ds = sm.from_arrow({"x": np.ones(ROWS)}).persist()

    def doubled_in_place(table):
        values = table["x"].values
        return torch.as_tensor(values, device=ctx.device).mul_(2) if len(values) else values

    for table in ds.iter_batches():
        doubled_in_place(table)
    assert seen(ds.with_columns(x=doubled_in_place).collect()) == [2]
    assert seen(ds.collect()) == [1]
