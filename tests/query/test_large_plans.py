"""Each operator on ten times its budgets. Rows are made as they are read."""

import gc
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import spanmem as sm
from tests import watch

pytestmark = pytest.mark.slow

MiB = 1 << 20
BUDGET, ROW_BYTES, PRIME = 8 * MiB, 64, 1_000_003


def numbered(ctx, rows, **columns):
    """Made as it is read, from a function of the row numbers for each column."""
    starts = np.arange(0, rows, 10_000)[ctx.rank :: ctx.size]

    def expand(table):
        def records():
            for start in table["start"].to_arrow().to_pylist():
                i = np.arange(start, min(start + 10_000, rows))
                yield pa.record_batch({name: make(i) for name, make in columns.items()})

        return pa.RecordBatchReader.from_batches(schema, records())

    schema = pa.record_batch({name: make(np.arange(0)) for name, make in columns.items()}).schema
    return sm.from_arrow({"start": starts}).map_batches(expand, schema)


def text(i):
    offsets, data = (
        np.arange(len(i) + 1, dtype=np.int32) * 40,
        (i % 26 + 97).astype("u1").repeat(40),
    )
    return pa.Array.from_buffers(
        pa.string(), len(i), [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )


def totals(ds, *names):
    found = ds.group_by().agg(n=(None, "count"), **{name: (name, "sum") for name in names})
    return tuple(found.collect().to_pylist()[0].values())


def operate(ctx, operator, rows, folder):
    ds = numbered(ctx, rows, k=lambda i: i * PRIME % rows, i=lambda i: i, text=text)
    triangle = rows * (rows - 1) // 2
    if operator == "join":
        other = numbered(ctx, rows, k=lambda i: i + rows // 2, j=lambda i: i, other=text)
        joined = ds.join(other, "k", "full").filter(lambda t: t["text"].fill_null(t["other"]) > "a")
        assert totals(joined, "i", "j") == (rows + rows // 2, triangle, triangle)
    elif operator == "group_by":
        halved = ds.with_columns(k=lambda t: (t["k"] / 2).cast("int64"))
        groups = halved.group_by("k").agg(
            i=("i", "sum"), z=("text", "max"), d=("i", "count_distinct")
        )
        assert totals(groups.filter(lambda t: t["z"] > "a"), "i", "d") == (
            rows // 2,
            triangle,
            rows,
        )
    elif operator == "distinct":
        kept = sm.concat([ds, ds]).distinct("k", "first").filter(lambda t: t["text"] > "a")
        assert totals(kept, "i") == (rows, triangle)
    elif operator == "sort":
        seen = []
        for table in ds.sort("k").iter_batches():
            k, i, texts = table.to_arrow().combine_chunks().columns
            k, i = k.to_numpy(), i.to_numpy()
            assert (np.diff(k) == 1).all() and (i * PRIME % rows == k).all()
            assert texts.chunk(0) == text(i)
            seen += [int(k[0]), int(k[-1]) + 1]
        ends = [end for theirs in sm.all_gather(seen) for end in theirs]
        assert [0, *ends[1::2]] == [*ends[::2], rows]
        assert totals(ds.sort("k", True).head(rows // 2), "k")[1] == sum(range(rows // 2, rows))
    else:
        ds.shuffle("k").write_parquet(folder / "a", overwrite=True)
        sm.read_parquet(folder / "a").distinct("k").write_parquet(folder / "b", overwrite=True)
        assert totals(sm.read_parquet(folder / "b"), "i") == (rows, triangle)


@pytest.mark.parametrize(
    ("ranks", "operator"),
    [
        pytest.param(1, "join", marks=pytest.mark.exhaustive),
        (2, "join"),
        pytest.param(2, "group_by", marks=pytest.mark.exhaustive),
        pytest.param(1, "distinct", marks=pytest.mark.exhaustive),
        (2, "sort"),
        (1, "files"),
    ],
)
def test_ten_times_the_budgets(device, ranks, operator, tmp_path):
    rows = 10 * BUDGET * ranks * (1 + (device == "cuda")) // ROW_BYTES

    def job(ctx):
        operate(ctx, operator, 20_000, tmp_path)
        idle = watch.resident()
        gc.disable()  # so that a cycle which keeps spilled rows shows
        operate(ctx, operator, rows, tmp_path)
        ctx.runtime.memory.collect()
        return ctx.stats(), watch.resident("VmHWM") - idle, watch.open_files_in(tmp_path / "spill")

    budgets = {"device_memory": BUDGET, "host_memory": BUDGET, "spill_dir": tmp_path / "spill"}
    # Some kernels serve only large inputs. Other processes compile them, which takes memory.
    sm.run(operate, operator, rows, tmp_path, ranks=ranks, device=device, **budgets)
    for stats, growth, files in sm.run(job, ranks=ranks, device=device, **budgets):
        assert max(stats.peak_device_bytes, stats.peak_host_bytes) <= BUDGET
        assert 5 * BUDGET < stats.spilled_to_disk_bytes < 12 * rows * ROW_BYTES / ranks
        assert growth < BUDGET + 100 * MiB and not files
    assert not os.listdir(tmp_path / "spill")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_hot_key_that_is_larger_than_the_budget(device, ranks):
    def job(ctx):
        hot = numbered(ctx, 10_000_000, k=lambda i: np.where(i % 10, 5, i // 10))
        unique = numbered(ctx, 1_000_000, k=lambda i: i, j=lambda i: i)
        return totals(hot.join(unique, "k"), "j")

    found = sm.run(job, ranks=ranks, device=device, device_memory="32MiB", host_memory="32MiB")
    assert found[0] == (10_000_000, 5 * 9_000_000 + sum(range(1_000_000)))


@pytest.mark.gpu
def test_a_frame_with_more_text_than_32_bits_count():
    rows = (1 << 31) // 40 + 1000
    with sm.init(device="cuda", device_memory="24GiB", host_memory="24GiB") as ctx:
        if ctx.runtime.operator_budget < 3 << 30:
            pytest.skip("the machine is too small")
        i = np.arange(rows)
        texts = pa.chunked_array(map(text, np.array_split(i, 8)))
        ds = sm.from_arrow(pa.table({"i": i, "text": texts})).persist()
        assert ds.filter(lambda t: pc.starts_with(t["text"].to_arrow(), "a")).count() == -(
            -rows // 26
        )
        found = ds.sort("i", descending=True).collect()
    assert found["text"] == pa.chunked_array(map(text, np.array_split(i[::-1], 8)))
