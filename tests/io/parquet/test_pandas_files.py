"""What pandas saves, and what it reads of our output."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.opening import open_any
from tests.io.sources import read_in_shares

pytestmark = pytest.mark.filterwarnings("ignore:.*(fastparquet|infer_string)")


def write_ipc(frame, path, new):
    table = pa.table(frame)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=7),
    "fastparquet": lambda frame, path: frame.to_parquet(path, engine="fastparquet"),
    "file": lambda frame, path: write_ipc(frame, path, pa.ipc.new_file),
    "stream": lambda frame, path: write_ipc(frame, path, pa.ipc.new_stream),
}


def save(folder, indexes, write=WRITERS["parquet"]):
    """Write a frame for each index, and return them as one."""
    frames, rows = [], 0
    for number, index in enumerate(indexes):
        frames.append(pd.DataFrame({"v": np.arange(rows, rows + len(index))}, index))
        write(frames[-1], folder / str(number))
        rows += len(index)
    return pd.concat(frames)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "indexes",
    [
        [pd.RangeIndex(101, 131, name="id"), pd.RangeIndex(20, name="id")],
        [pd.RangeIndex(50, 10, -2, name="id"), pd.Index([9, 4, 7], name="id")],
        [pd.RangeIndex(20), pd.RangeIndex(40, 70)],
    ],
    ids=["named", "stored and not", "unnamed"],
)
def test_each_row_keeps_its_label(ctx, tmp_path, writer, indexes):
    wanted = save(tmp_path, indexes, WRITERS[writer])
    found = read_in_shares(ctx, open_any(tmp_path), 3)
    pd.testing.assert_frame_equal(found.to_pandas(), wanted)


def test_a_default_index_joins_labels_that_other_files_store(ctx, tmp_path):
    wanted = save(tmp_path, [pd.RangeIndex(3), pd.Index([9, 4, 7])])
    pd.testing.assert_frame_equal(sm.read_parquet(tmp_path, ctx=ctx).collect().to_pandas(), wanted)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("second", [pd.RangeIndex(4), pd.RangeIndex(3, 7)], ids=str)
def test_the_default_index_adds_no_column(tmp_path, writer, second):
    save(tmp_path, [pd.RangeIndex(3), second], WRITERS[writer])
    assert open_any(tmp_path).schema.names == ["v"]


def transform(ctx, folder, out):
    rows = sm.read_parquet(folder, filter=(pc.field("v") >= 9) & (pc.field("id") != 115))
    rows = rows.filter(lambda t: t["v"] != 12).sort("v", descending=True)
    rows.write_parquet(out)
    joined = rows.join(rows.group_by("id").agg(most=("v", "max")), on="id")
    return rows.collect(), joined.sort("id").collect()


def test_labels_stay_through_a_plan_and_its_output(pair, tmp_path):
    (tmp_path / "in").mkdir()
    indexes = [pd.RangeIndex(101, 131, name="id"), pd.RangeIndex(20, 0, -1, name="id")]
    frame = save(tmp_path / "in", indexes)
    wanted = frame.query("v >= 9 and id != 115 and v != 12")[::-1]
    rows, joined = pair.run(transform, tmp_path / "in", tmp_path / "out")[0]
    pd.testing.assert_frame_equal(rows.to_pandas(), wanted)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), wanted)
    assert joined["id"].to_pylist() == sorted(wanted.index)
    assert joined["most"].to_pylist() == wanted.sort_index()["v"].tolist()


@pytest.mark.parametrize("format", ["parquet", "ipc"])
def test_a_range_that_outlived_its_rows_labels_none(ctx, tmp_path, format):
    table = pa.table(pd.DataFrame({"v": range(4)}, pd.RangeIndex(101, 105, name="id")))
    for number, rows in enumerate([[3, 1], [0, 2]]):
        if format == "parquet":
            pq.write_table(table.take(rows), tmp_path / str(number))
        else:
            write_ipc(table.take(rows), tmp_path / str(number), pa.ipc.new_file)
    found = read_in_shares(ctx, open_any(tmp_path), 1).to_pandas()
    pd.testing.assert_frame_equal(found, pd.DataFrame({"v": [3, 1, 0, 2]}))


def test_pandas_reads_columns_that_were_widened_added_or_left_out(ctx, tmp_path):
    (tmp_path / "in" / "k=a").mkdir(parents=True)
    narrow = pd.DataFrame({0: pd.array([1], "Int8")}, pd.Index([5], "int8", name="id"))
    narrow.to_parquet(tmp_path / "in" / "k=a" / "0.parquet")
    wide = pd.DataFrame({0: [1000]}, pd.Index([2000], name="id"))
    wide.to_parquet(tmp_path / "in" / "k=a" / "1.parquet")
    rows = sm.read_parquet(tmp_path / "in", ctx=ctx)
    rows.write_parquet(tmp_path / "all")
    wanted = {"0": {5: 1, 2000: 1000}, "k": {5: "a", 2000: "a"}}
    assert pd.read_parquet(tmp_path / "all").to_dict() == wanted
    rows.select("k").write_parquet(tmp_path / "one")
    for engine in ("pyarrow", "fastparquet"):
        assert pd.read_parquet(tmp_path / "one", engine=engine)["k"].tolist() == ["a", "a"]


def test_nullable_integers_stay_exact_when_widened_or_absent(ctx, tmp_path):
    frames = [
        pd.DataFrame({"v": [1], "id": pd.array([5], "UInt8")}),
        pd.DataFrame({"v": [2], "id": pd.array([2**60 + 1], "Int64")}),
        pd.DataFrame({"v": [3]}),
    ]
    for number, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{number}.parquet")
    found = sm.read_parquet(tmp_path, ctx=ctx).collect().to_pandas()
    pd.testing.assert_frame_equal(found, pd.concat(frames, ignore_index=True))
