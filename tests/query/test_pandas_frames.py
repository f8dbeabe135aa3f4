"""A pandas index stays with its rows when a frame is given to ``from_arrow``."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import spanmem as sm

FRAME = pd.DataFrame({"v": np.arange(12) * 5 % 12})
INDEXES = [
    pd.RangeIndex(101, 113, name="id"),
    pd.RangeIndex(12, name="id"),
    pd.RangeIndex(50, 14, -3),
    pd.Index(list("abcdefghijkl")),
]


def run_of(ctx, frame):
    return frame.iloc[len(frame) * ctx.rank // ctx.size : len(frame) * (ctx.rank + 1) // ctx.size]


@pytest.mark.parametrize("index", [*INDEXES, pd.RangeIndex(101, 113)], ids=repr)
def test_the_index_of_a_whole_frame(ctx, index):
    frame = FRAME.set_axis(index)
    table = pa.table(frame)
    for make in (lambda: frame, lambda: table, lambda: table.to_reader(5)):
        found = sm.Table.from_arrow(make()).to_arrow().sort_by("v")
        assert_frame_equal(found.to_pandas(), frame.sort_values("v"))
    for data in (frame, [frame[:5], frame[5:5], frame[5:]], table.to_reader(5)):
        found = sm.from_arrow(data).filter(lambda t: t["v"] > 2).sort("v").collect()
        assert_frame_equal(found.to_pandas(), frame[frame.v > 2].sort_values("v"))


def test_the_index_of_shares_and_of_a_replicated_frame(session):
    frames = [FRAME.set_axis(index) for index in INDEXES]
    unnamed = FRAME.set_axis(pd.RangeIndex(101, 113))

    def job(ctx):
        datasets = [sm.from_arrow(run_of(ctx, frame)) for frame in frames]
        datasets.append(sm.from_arrow(unnamed, replicated=True))
        return [ds.sort("v").collect() for ds in datasets]

    for found, frame in zip(session.run(job)[0], [*frames, unnamed], strict=True):
        assert_frame_equal(found.to_pandas(), frame.sort_values("v"))


def test_the_default_index_adds_no_column_however_the_frame_is_cut(session):
    def job(ctx):
        own = run_of(ctx, FRAME)
        dealt = [FRAME[start : start + 3] for start in range(0, 12, 3)][ctx.rank :: ctx.size]
        shares = own, own.reset_index(drop=True), dealt, FRAME[:0] if ctx.rank else FRAME
        return [sm.from_arrow(share).sort("v").collect() for share in shares]

    for found in session.run(job)[0]:
        assert_frame_equal(found.to_pandas(), FRAME.sort_values("v", ignore_index=True))


def test_the_chunks_of_a_frame_with_the_default_index_can_be_concatenated(session):
    def job(ctx):
        chunks = [sm.from_arrow(FRAME[start : start + 4], replicated=True) for start in (0, 4, 8)]
        kept = [chunk.filter(lambda t: t["v"] > 2).persist() for chunk in chunks]
        with pytest.raises(ValueError, match=r"unnamed pandas index.*reset_index"):
            sm.concat([chunks[0], chunks[2]])
        return sm.concat(chunks).collect(), sm.concat(kept).collect()

    whole, filtered = session.run(job)[0]
    assert_frame_equal(whole.to_pandas(), FRAME)
    assert_frame_equal(filtered.to_pandas(), FRAME[FRAME.v > 2].reset_index(drop=True))


def test_shares_whose_unnamed_index_would_be_lost_are_refused(pair):
    def job(ctx):
        ds = sm.from_arrow(run_of(ctx, FRAME.set_axis(pd.RangeIndex(101, 113))))
        with pytest.raises(ValueError, match="name it with rename_axis"):
            ds.count()

    pair.run(job)


def test_a_range_left_over_from_before_a_slice_labels_nothing(ctx):
    stale = pa.table(FRAME.set_axis(INDEXES[0]))[3:]
    assert sm.Table.from_arrow(stale).column_names == sm.from_arrow(stale).schema.names == ["v"]


@pytest.mark.parametrize("index", [*INDEXES, FRAME.index], ids=repr)
def test_a_function_that_uses_pandas_keeps_the_index(ctx, index):
    frame = FRAME.set_axis(index)
    ds = sm.from_arrow(frame)
    found = ds.map_batches(lambda t: t.to_arrow().to_pandas().query("v > 2")).collect().to_pandas()
    wanted = frame.query("v > 2")
    assert_frame_equal(found, wanted.reset_index(drop=True) if index is FRAME.index else wanted)
    fresh = ds.map_batches(lambda t: pd.DataFrame({"n": [len(t)]}))
    assert fresh.collect().to_pydict() == {"n": [12]}


def test_a_shuffle_keeps_a_named_range_index(ctx):
    frame = FRAME.set_axis(INDEXES[0])
    with sm.Shuffler(3) as shuffler:
        shuffler.insert(frame, "v")
        shuffler.finish()
        pieces = [piece.to_arrow().to_pandas() for p in range(3) for piece in shuffler.extract(p)]
    assert_frame_equal(pd.concat(pieces).sort_values("v"), frame.sort_values("v"))


def shuffled_frame(ctx, *slices):
    with sm.Shuffler(1) as shuffler:
        for frame in slices:
            shuffler.insert(frame, "k")
        shuffler.finish()
        tables = [pa.table(t) for p in shuffler.local_partitions for t in shuffler.extract(p)]
    return pa.concat_tables(tables).to_pandas() if tables else None


def test_a_shuffler_keeps_or_refuses_a_range_with_no_name(ctx):
    frame = pd.DataFrame({"k": range(10, 19)})
    assert shuffled_frame(ctx, frame[5:], frame[:5])["k"].tolist() == [
        *range(15, 19),
        *range(10, 15),
    ]
    assert shuffled_frame(ctx, frame[::2], frame[1::2])["k"].to_dict() == frame["k"].to_dict()
    with pytest.raises(ValueError, match=r"starts at 101, which would be lost.*rename_axis"):
        shuffled_frame(ctx, frame.set_axis(pd.RangeIndex(101, 110)))


def test_ranks_give_a_shuffler_slices_of_one_frame(pair):
    frame = pd.DataFrame({"k": range(10)})
    found = pair.run(lambda ctx: shuffled_frame(ctx, frame[5 * ctx.rank : 5 * ctx.rank + 5]))
    pd.testing.assert_frame_equal(found[0], frame)
