"""What Dask does next with the result of a merge or a shuffle, against pandas."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.callbacks import Callback

from spanmem.dask import merge, shuffle
from tests.dask import frames
from tests.dask.chains import Chain, spent_by_user

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:You are merging on int and float",
        "ignore:Merging dataframes with merge column data",
    ),
]

ORDERS = pd.DataFrame(
    {
        "user": np.random.default_rng(0).integers(0, 20, 200),
        "total": np.random.default_rng(1).permutation(200),
    }
)
USERS = pd.DataFrame({"user": range(20), "age": np.random.default_rng(2).integers(18, 70, 20)})
JOINED = ORDERS.merge(USERS)


@pytest.fixture
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def joined(user_partitions):
    return merge(dd.from_pandas(ORDERS, 4), dd.from_pandas(USERS, user_partitions), on="user")


def assert_masks_and_assigns(result):
    assert result[result.age > 40].total.sum().compute() == JOINED[JOINED.age > 40].total.sum()
    found = result.assign(p=result.total * result.age).compute()
    frames.assert_same_rows(found, JOINED.assign(p=JOINED.total * JOINED.age))


@pytest.mark.parametrize("user_partitions", [1, 4])
def test_masks_and_assign(synchronous, user_partitions):
    result = joined(user_partitions)
    assert_masks_and_assigns(result)
    assert_masks_and_assigns(result.optimize())


@pytest.mark.parametrize("user_partitions", [1, 4])
def test_masks_and_assign_on_a_cluster(client, user_partitions):
    assert_masks_and_assigns(joined(user_partitions))


def run_chain(seed, folder):
    chain = Chain(seed, folder)
    for _ in range(seed % 5 + 1):
        chain.grow()
    chain.check()


@pytest.mark.parametrize("seed", range(60))
def test_random_chains(synchronous, seed, tmp_path):
    run_chain(seed, tmp_path)


@pytest.mark.parametrize("seed", range(60, 72))
def test_random_chains_on_a_cluster(clusters, seed, tmp_path):
    with clusters("plain").as_current():
        run_chain(seed, tmp_path)


def test_a_mask_and_a_renaming_add_no_shuffle_and_no_second_join():
    result = joined(4)
    renamed = result.rename(columns={"age": "years"}).map_partitions(pd.DataFrame.copy)
    optimised = renamed[result.age > 40].optimize(fuse=False)
    names = [type(node).__name__ for node in optimised.expr.walk()]
    assert [name for name in names if "Merge" in name or "Shuffle" in name] == ["SpanmemMerge"]


@pytest.mark.parametrize("user_partitions", [1, 4])
def test_what_dask_aligns_by_label(synchronous, user_partitions):
    result = joined(user_partitions)
    labels = result.compute().index
    assert labels.is_unique
    assert labels.is_monotonic_increasing
    found = result.assign(spent=spent_by_user(result)).compute()
    frames.assert_same_rows(found, JOINED.assign(spent=spent_by_user(JOINED)))


def test_labels_do_not_depend_on_the_columns_that_are_read(synchronous, tmp_path):
    wide = ORDERS.assign(**{f"unused{number}": 0.5 for number in range(8)})
    dd.from_pandas(wide, 8).to_parquet(tmp_path)
    result = merge(dd.read_parquet(tmp_path), USERS, "user")
    pd.testing.assert_series_equal(result.total.compute(), result.compute().total)


@pytest.mark.parametrize(
    "make",
    [
        lambda: joined(4),
        lambda: shuffle(dd.from_pandas(JOINED, 3), "user"),
        lambda: shuffle(joined(1), "user"),
    ],
    ids=["merge", "shuffle", "both"],
)
def test_arithmetic_with_a_transform_by_the_key(synchronous, make):
    def shares(frame):
        older = frame[frame.age > 30]
        return (older.total / spent_by_user(older)).to_frame()

    frames.assert_same_rows(shares(make()).compute(), shares(JOINED))


def test_arithmetic_that_dask_would_misalign_is_refused(synchronous):
    for result in (joined(1), shuffle(dd.from_pandas(JOINED, 3), "age")):
        with pytest.raises(ValueError, match=r"together with spanmem\.dask\.shuffle"):
            (result.total / spent_by_user(result)).compute()


def test_dasks_join_still_shuffles_rows_that_a_transform_takes_as_grouped(synchronous):
    result = joined(4)
    share = (result.total / spent_by_user(result)).sum()
    again = result.merge(dd.from_pandas(USERS, 4), on="user", broadcast=False)
    assert (again.total.count() + share).compute() == pytest.approx(len(ORDERS) + len(USERS))


@pytest.mark.parametrize("how", ["left", "outer"])
def test_a_side_that_the_optimiser_splits_into_more_partitions(synchronous, how):
    """Dask declares one partition for this group-by, and gives it more when it tunes the graph."""

    def totals(frame):
        return frame.groupby(["user", "age"]).total.sum().reset_index()

    others = pd.DataFrame({"user": range(15, 25), "other": 1})
    found = merge(others, totals(dd.from_pandas(JOINED, 40)), "user", how).compute()
    frames.assert_same_rows(found, others.merge(totals(JOINED), how))


@pytest.mark.parametrize("unmatched", [False, True])
@pytest.mark.parametrize("user_partitions", [1, 4])
@pytest.mark.parametrize("how", ["left", "right", "outer"])
def test_one_unmatched_row_gives_every_partition_pandas_dtypes(
    synchronous, how, user_partitions, unmatched
):
    orders = ORDERS.assign(user=ORDERS.user.mask(unmatched & (ORDERS.total == 0), 99))
    users = USERS.assign(age=USERS.age.astype("int8"), adult=USERS.age > 21)
    lazy = [dd.from_pandas(orders, 4), dd.from_pandas(users, user_partitions)]
    eager = [orders, users]
    if how == "right":
        lazy, eager = lazy[::-1], eager[::-1]
    result, wanted = merge(*lazy, "user", how), pd.merge(*eager, how, "user")
    for partition in dask.compute(*result.to_delayed()):
        assert partition.dtypes.equals(wanted.dtypes)
    assert (result.age * result.age).sum().compute() == (wanted.age * wanted.age).sum()
    texts = result.age.dropna().astype(str).value_counts().compute()
    assert texts.to_dict() == wanted.age.dropna().astype(str).value_counts().to_dict()


@pytest.mark.parametrize(
    "use",
    [
        lambda f, folder: f[f.age > 40].total.sum().compute(),
        lambda f, folder: f.assign(p=f.total / f.age).groupby("age").p.mean().compute(),
        lambda f, folder: f.groupby("age").agg({"total": "sum"}).compute(),
        lambda f, folder: merge(f, USERS, "user", "left").to_parquet(folder),
        lambda f, folder: f.head(),
    ],
    ids=["mask", "assign", "agg", "to_parquet", "head"],
)
def test_a_broadcast_left_join_streams_where_dtypes_do_not_show(synchronous, tmp_path, use):
    held = []

    def count_frames(key, result, graph, state, worker):
        frames = [found for found in state["cache"].values() if isinstance(found, pd.DataFrame)]
        held.append(sum(len(frame) == len(ORDERS) for frame in frames))

    orders = dd.from_map(lambda number: ORDERS, range(40), meta=ORDERS.iloc[:0])
    with Callback(posttask=count_frames):
        use(merge(orders, USERS, "user", "left"), tmp_path)
    assert 0 < max(held) < 10


@pytest.mark.parametrize("user_partitions", [1, 3])
def test_a_persisted_left_join_on_keys_of_two_kinds(client, user_partitions):
    orders, users = (f.assign(code=f.user.astype("int64[pyarrow]")) for f in (ORDERS, USERS[1:]))
    lazy = dd.from_pandas(orders, 4)
    keys = ["code", "user"]
    result = merge(lazy[lazy.total > 5], dd.from_pandas(users, user_partitions), keys, "left")
    wanted = orders[orders.total > 5].merge(users, "left", keys)
    texts = result[["age"]].persist().age.dropna().astype(str).compute()
    assert sorted(texts) == sorted(wanted.age.dropna().astype(str))
