"""Shuffles and merges on real workers, which may die or run short of memory."""

import os
import signal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import WorkerPlugin

from spanmem.dask import merge, shuffle
from tests import oracle, workers
from tests.dask import frames
from tests.workers import MiB

pytestmark = pytest.mark.slow


def test_every_dtype_travels(client):
    frame = frames.everything(400)
    result = shuffle(frames.cut(frame, 4), "int64", 3).persist()
    homes = oracle.partitions_of_integers(frame["int64"], 3)
    wanted = frame.iloc[np.argsort(homes, kind="stable")]
    for _ in range(2):
        pd.testing.assert_frame_equal(result.compute(), wanted)


class Killer(WorkerPlugin):
    """Kills the first worker on which a second task of some name enters some state."""

    name = "killer"

    def __init__(self, prefix, state, mark):
        self.prefix, self.state, self.mark, self.seen = prefix, state, mark, 0

    def transition(self, key, start, finish, **_):
        self.seen += finish == self.state and key[0].startswith(self.prefix)
        if self.seen == 2:
            try:
                self.mark.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def assert_survives(client, prefix, state, mark):
    left = dd.from_map(frames.numbered, range(11))
    right = dd.from_map(frames.numbered, range(3, 6))[["key", "id"]]
    before = set(client.nthreads())
    client.register_plugin(Killer(prefix, state, mark))
    try:
        found = merge(left, right, "key", "outer", npartitions=24).compute()
    finally:
        client.unregister_worker_plugin("killer")
    assert len(before - set(client.nthreads())) == 1
    sides = (pd.concat(map(frames.numbered, numbers)) for numbers in (range(11), range(3, 6)))
    wanted = next(sides).merge(next(sides)[["key", "id"]], "outer", "key")
    frames.assert_same_rows(found, wanted)


@pytest.mark.parametrize(
    ("prefix", "state"),
    [
        ("cut", "executing"),
        ("split-shuffle", "flight"),
        ("gather", "memory"),
        ("spanmemmerge", "executing"),
    ],
)
def test_a_worker_is_killed_in_each_phase(clusters, prefix, state, tmp_path):
    with (client := clusters("plain")).as_current():
        assert_survives(client, prefix, state, tmp_path / "killed")


def test_one_of_our_workers_is_killed(tight_client, tmp_path):
    assert_survives(tight_client, "spanmemshuffle", "memory", tmp_path / "killed")


def summary(part):
    homes = np.unique(oracle.partitions_of_integers(part["key"], 10))
    return pd.DataFrame({"rows": len(part), "ids": part["id"].sum(), "home": homes})


def test_ten_times_the_budgets(tight_client):
    rows, count = 16 * MiB // 32, 10
    ddf = dd.from_map(frames.numbered, range(count), rows=rows, distinct=1 << 40)
    spilled = sum(workers.moved(tight_client, "disk-write", name) for name in (0, 1))
    found = shuffle(ddf, "key").map_partitions(summary).compute()
    assert list(found["home"]) == list(range(count))
    assert (found["rows"].sum(), found["ids"].sum()) == (rows * count, sum(range(rows * count)))
    spilled -= sum(workers.moved(tight_client, "disk-write", name) for name in (0, 1))
    assert -spilled > 100 * MiB
