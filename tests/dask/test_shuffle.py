"""`spanmem.dask.shuffle` on Dask's local schedulers."""

import datetime as dt
import uuid
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dask.utils import key_split

from spanmem.dask import shuffle
from tests import oracle
from tests.dask import frames


def assert_shuffled(ddf, frame, homes, scheduler="sync"):
    for number, part in enumerate(frames.parts_of(ddf, scheduler)):
        wanted = frame[homes == number]
        if isinstance(wanted.index, pd.RangeIndex):
            wanted.index = pd.Index(wanted.index.to_numpy(), name=wanted.index.name)
        pd.testing.assert_frame_equal(part, wanted, check_freq=False)


def homes_of(frame, on, partitions):
    table = pa.table({str(name): pa.array(frame[name], from_pandas=True) for name in on})
    return oracle.partitions_of(table, table.column_names, partitions)


@pytest.mark.parametrize("key", frames.keys([1]).columns)
def test_a_key_goes_where_the_hash_says(ctx, key):
    frame = frames.keys(np.random.default_rng(1).integers(0, 40, 200))[[key]].assign(n=range(200))
    assert_shuffled(shuffle(frames.cut(frame, 3), key, 5), frame, homes_of(frame, [key], 5))


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_every_dtype_is_kept(scheduler):
    frame, on = frames.everything(300), ["object", "Int16", "int64"]
    ddf = frames.cut(frame, 4)
    result = shuffle(ddf, on)
    assert (result.npartitions, result.known_divisions) == (4, False)
    pd.testing.assert_series_equal(result.dtypes, ddf.dtypes)
    assert_shuffled(result, frame, homes_of(frame, on, 4), scheduler)


@pytest.mark.parametrize(
    "index",
    ["object", "arrow_string", "category", "zoned", "Int16", "period", ["object", "int8"], None],
    ids=str,
)
def test_the_index_is_kept(index):
    frame = frames.keys(np.arange(120) % 40)
    frame.index = frame.set_index(index).index if index else pd.RangeIndex(500, 140, -3, name="i")
    frame = frame[["int64", "float32"]]
    result = shuffle(frames.cut(frame, 3), "int64", 4)
    assert_shuffled(result, frame, homes_of(frame, ["int64"], 4))


def test_a_key_may_be_the_index():
    frame = frames.numbered(0).set_index("key")
    result = shuffle(dd.from_pandas(frame, 3, sort=False), "key")
    assert_shuffled(result, frame, oracle.partitions_of_integers(frame.index, 3))


@pytest.mark.parametrize(
    "names",
    [[2, 0, 1], ["k", 1.5, None], ["k", "x", "x"], pd.MultiIndex.from_product([["a"], [3, 2, 1]])],
    ids=str,
)
def test_columns_may_have_any_names(names):
    frame = frames.numbered(0).set_axis(names, axis=1)
    result = shuffle(frames.cut(frame, 3), names[0])
    assert_shuffled(result, frame, oracle.partitions_of_integers(frame.iloc[:, 0], 3))
    assert result[names[0]].sum().compute(scheduler="sync") == frame.iloc[:, 0].sum()


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (5, 1), (18, 27), (37, 34), (2, 1030)])
def test_any_numbers_of_partitions(inputs, outputs):
    frame = frames.numbered(0, 3000)
    result = shuffle(frames.cut(frame, inputs), "key", outputs)
    parts = dask.get(dict(result.optimize().dask), result.optimize().__dask_keys__())
    homes = oracle.partitions_of_integers(frame["key"], outputs)
    assert [list(part["id"]) for part in parts] == [
        list(np.flatnonzero(homes == number)) for number in range(outputs)
    ]


def test_tasks_do_not_grow_with_the_square_of_the_partitions():
    ddf = dd.from_map(frames.numbered, range(400))
    assert len(shuffle(ddf, "key").optimize().dask) < 400 * 40


def test_partitions_that_differ_from_what_was_declared():
    """As after a left join, or where a reader saw only nulls."""
    whole = pd.DataFrame({"key": np.arange(50), "v": 1})
    parts = [
        whole,
        whole.astype({"key": float}).shift(1),
        whole.astype({"key": object})[["v", "key"]],
        pd.DataFrame({"key": [None], "v": 1}),
        pd.DataFrame(columns=["key", "v"]),
    ]
    found = frames.parts_of(shuffle(frames.of_parts(parts), "key", 7))
    assert sum(map(len, found)) == 151
    for number, part in enumerate(found):
        keys = [None if pd.isna(key) else int(key) for key in part["key"]]
        assert {oracle.partition_of([key], 7) for key in keys} == {number}
        assert set(part["v"].dropna()) == {1}


def test_categories_that_dask_does_not_know():
    frame = pd.DataFrame({"key": list("abcdefgh") * 5 + list("zyxa") * 10, "n": range(80)})
    ddf = dd.from_pandas(frame, 4).astype({"key": "category"})
    homes = homes_of(frame, ["key"], 16)
    for number, part in enumerate(frames.parts_of(shuffle(ddf, "key", 16))):
        assert set(part["key"].cat.categories) <= set(frame["key"])
        assert list(part["key"]) == list(frame["key"][homes == number])


def test_equal_objects_meet_whatever_lies_beside_them():
    noon = pd.Timestamp("2020-01-01 12:00", tz="UTC")
    alike = [
        (1, 1.0, True, Decimal("1.00"), np.int8(1)),
        (0.5, Decimal("0.50")),
        ("text", "text"),
        (None, np.nan, pd.NA),
        (2**70, float(2**70)),
        ((1, "a"), (1.0, "a")),
        (noon, noon.tz_convert("Asia/Tokyo").to_pydatetime()),
        (dt.timedelta(1), pd.Timedelta("1D"), np.timedelta64(1, "D")),
        (dt.time(3), dt.time(3)),
        (uuid.UUID(int=5), uuid.UUID(int=5)),
    ]
    rows = [(value, group) for group, values in enumerate(alike) for value in values]
    frame = pd.DataFrame(rows, columns=["key", "group"], dtype=object)
    ddf = frames.of_parts([frame, *(frame.iloc[[row]] for row in range(len(frame)))])
    found = [set(part["group"]) for part in frames.parts_of(shuffle(ddf, "key", 11))]
    assert sorted(group for groups in found for group in groups) == list(range(len(alike)))
    assert 2 in found[oracle.partition_of(["text"], 11)]


@pytest.mark.parametrize("key", ["interval", "sparse", "half", "bins"])
def test_other_keys_that_pandas_groups_by(key):
    frame = frames.everything(200).assign(bins=lambda f: pd.cut(f["int64"], 9))[[key]]
    found = [set(part[key]) for part in frames.parts_of(shuffle(frames.cut(frame, 3), key))]
    assert sum(map(len, found)) == len(set(frame[key]))


def test_no_rows():
    frame = frames.everything(0)
    assert_shuffled(shuffle(frames.of_parts([frame] * 2), "object", 3), frame, np.zeros(0))


def test_nothing_runs_until_it_is_computed_and_only_used_columns_are_read():
    asked = []

    def read(number, columns=None):
        asked.append(columns)
        return frames.numbered(number)[columns]

    result = shuffle(dd.from_map(read, range(3), meta=frames.numbered(0)[:0]), "key")
    assert not asked
    assert result["id"].sum().compute(scheduler="sync") == sum(range(3000))
    assert [sorted(columns) for columns in asked] == [["id", "key"]] * 3


def test_it_composes_with_dasks_own_operations():
    frame = frames.numbered(0, 3000, 100)
    ddf = dd.from_pandas(frame, 4, sort=False)
    with dask.config.set({"scheduler": "sync", "dataframe.shuffle.method": "tasks"}):
        result = shuffle(ddf, "key")
        for each in (result, result.persist(), shuffle(result, "id", 2)):
            frames.assert_same_rows(each[each.x > 9].compute(), frame[frame.x > 9])
        assert len(result) == 3000
        assert sorted(result.index.compute()) == sorted(frame.index)
        pd.testing.assert_frame_equal(result.head(3), frames.parts_of(result)[0].head(3))
        # Dask must not take our partitions for those of its own hash.
        theirs = ddf.drop_duplicates("key", split_out=4)[["key"]].shuffle("key")
        assert len(result.merge(theirs, on="key", broadcast=False).compute()) == 3000


def test_the_scheduler_does_not_steal_the_tasks_that_pick_pieces():
    from distributed.stealing import fast_tasks

    graph = shuffle(dd.from_map(frames.numbered, range(3)), "key").optimize().dask
    assert sum(key_split(key) in fast_tasks for key in graph) == 3 * (3 + 1)


@pytest.mark.parametrize(
    ("on", "npartitions", "error", "message"),
    [
        ("user", None, KeyError, "no column 'user' in the dataframe; it has int8, int32"),
        ([], None, ValueError, "there is no key"),
        ("lists", None, TypeError, "'lists' of the dataframe cannot be a key .* list<item: int64>"),
        ("complex", None, TypeError, "complex128"),
        ([["int8"]], None, TypeError, "not a list"),
        ("int8", 0, ValueError, "npartitions"),
        ("int8", 1.5, TypeError, "npartitions"),
    ],
)
def test_bad_arguments_fail_when_the_graph_is_built(on, npartitions, error, message):
    with pytest.raises(error, match=message):
        shuffle(frames.cut(frames.everything(5), 2), on, npartitions)


def test_other_mistakes():
    frame = frames.everything(20)
    ddf = frames.cut(frame, 2)
    with pytest.raises(TypeError, match="from_pandas"):
        shuffle(frame, "int8")
    with pytest.raises(TypeError, match="assign it to a column"):
        shuffle(ddf, ddf["int8"])
    with pytest.raises(TypeError, match="column 'anything' cannot be a key"):
        shuffle(ddf, "anything").compute(scheduler="sync")
