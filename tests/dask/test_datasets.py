"""Dask dataframes to and from a session's datasets."""

import contextlib
import datetime as dt
import os
import signal
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.dask import from_dataset, merge, shuffle, to_dataset
from spanmem.dask._transfer import staging
from tests.dask import frames
from tests.workers import MiB

pytestmark = pytest.mark.slow


@pytest.fixture(params=["no client", "client elsewhere", "plain workers", "our workers"])
def session(request, clusters, sessions, device):
    """Two ranks, and where Dask runs."""
    with contextlib.ExitStack() as stack:
        if request.param != "no client":
            client = clusters(device if request.param == "our workers" else "plain")
            stack.enter_context(client.as_current())
        if request.param.endswith("workers"):
            budget = {"device_memory": "64MiB"} if request.param == "plain workers" else {}
            yield stack.enter_context(sm.Session(client=client, device=device, **budget))
        else:
            sessions(device, 2).run(lambda ctx: ctx.state.clear())  # of what other tests left
            yield sessions(device, 2)
            sessions(device, 2).run(lambda ctx: ctx.state.clear())


def collected(session, name):
    return session.run(lambda ctx: ctx.state[name].collect())[0]


def test_rows_go_there_and_back_in_order(session):
    frame = frames.keys(np.arange(200) % 40).rename_axis("row")
    to_dataset(session, frames.cut(frame, 5), "there")
    wanted = pa.Table.from_pandas(frame.reset_index(), preserve_index=False)
    assert collected(session, "there").to_pylist() == wanted.to_pylist()
    assert session.run(lambda ctx: list(ctx.state)) == [["there"]] * 2

    def filter_rows(ctx):
        ctx.state["back"] = ctx.state["there"].filter(lambda t: t["row"] >= 10)

    session.run(filter_rows)
    back = from_dataset(session, "back")
    session.run(lambda ctx: ctx.state.clear())
    found, wanted = back.compute().set_index("row"), frame[10:]
    assert back.npartitions == 2
    assert list(back.index.compute()) == list(range(190))
    assert list(back.loc[100:101, "row"].compute()) == [110, 111]
    assert list(map(str, back.dtypes))[1:] == list(map(str, found.dtypes))
    kept = ["int8", "uint64", "bool", "float32", "Int16", "boolean", "zoned", "decimal", "period"]
    pd.testing.assert_frame_equal(found[kept], wanted[kept], check_index_type=False)
    assert frames.values(found) == frames.values(wanted)


def test_partitions_whose_types_differ_and_ranks_with_no_rows(pair):
    parts = [{"a": [None], 1: [1]}, {"a": ["x"], 1: [1.5]}, {"a": [], 1: []}, {"a": [], 1: []}]
    to_dataset(pair, frames.of_parts(list(map(pd.DataFrame, parts))), "mixed")
    assert collected(pair, "mixed").to_pydict() == {"a": [None, "x"], "1": [1.0, 1.5]}
    to_dataset(pair, dd.from_pandas(frames.numbered(0)[:0], 1), "mixed")
    empty = from_dataset(pair, "mixed").compute()
    pair.run(lambda ctx: ctx.state.clear())
    pd.testing.assert_frame_equal(empty, frames.numbered(0)[:0].reset_index(drop=True))


def test_an_index_with_no_name_stays_unless_it_numbers_the_rows(pair):
    days = pd.DataFrame({"sold": [3, 4]}, index=pd.to_datetime(["2020-01-01", "2020-01-02"]))
    to_dataset(pair, dd.from_pandas(days, 2), "days")
    assert collected(pair, "days").to_pydict() == pa.table(days).to_pydict()
    to_dataset(pair, dd.from_pandas(days.set_index("sold", drop=False), 2), "days")
    assert collected(pair, "days").to_pydict() == {"sold": [3, 4]}
    with pytest.raises(ValueError, match="both named 'sold', but differ"):
        to_dataset(pair, dd.from_pandas(days.rename_axis("sold"), 2), "days")
    pair.run(lambda ctx: ctx.state.clear())


@pytest.mark.parametrize("identifier", [2**60 + 1, 2**63 + 1])
def test_wide_integers_of_a_left_join_arrive_whole(pair, identifier):
    right = pd.DataFrame({"key": [1], "id": [identifier]})
    to_dataset(pair, merge(dd.from_dict({"key": [0, 1, 2]}, 2), right, "key", "left"), "ids")
    assert collected(pair, "ids")["id"].to_pylist() == [None, identifier, None]
    pair.run(lambda ctx: ctx.state.clear())


def objects(*values):
    return pd.Series(values, dtype=object)


@pytest.mark.parametrize(
    "parts",
    [
        [objects(dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 5))],
        [objects(pd.Timestamp(1))],
        [objects(pd.Timestamp(0, tz="UTC"), pd.Timestamp(0))],
        [objects(dt.time(1, tzinfo=dt.UTC))],
        [objects(2**70)],
        [objects(Decimal("0.12345678901234567890123")), [0.5]],
        [[2**60 + 1], [0.5]],
        [[-1], [2**63]],
    ],
)
def test_values_that_would_change_are_refused_on_all_ranks(pair, parts):
    pair.run(lambda ctx: ctx.state.update(kept="before"))
    with pytest.raises((TypeError, sm.RankFailed), match="column 'a'"):
        to_dataset(pair, frames.of_parts([pd.DataFrame({"a": part}) for part in parts]), "kept")
    assert pair.run(lambda ctx: ctx.state.pop("kept")) == ["before"] * 2


@pytest.mark.exhaustive
def test_more_than_the_budgets_and_nothing_through_the_client(tight_client, monkeypatch):
    rows, count = 2 * MiB // 24, 24
    ddf = dd.from_map(frames.numbered, range(count), rows=rows)
    with sm.Session(client=tight_client) as session:
        for name in ("put_on_owner", "take_from_owner"):
            monkeypatch.delattr(f"spanmem.dask._transfer.staging.{name}")
        to_dataset(session, ddf, "large")
        back = from_dataset(session, "large")
    firsts = back.map_partitions(lambda part: part["id"][:1]).compute()
    assert firsts.is_monotonic_increasing
    assert shuffle(back, "key", 8)["id"].sum().compute() == sum(range(rows * count))


def test_a_partition_that_comes_while_the_budget_is_full(tight):
    tables = [pa.table({"n": range(first, first + 200_000)}) for first in (0, 200_000)]
    staging.open_area(tight, "token")
    with tight.memory.reserve(tight.memory.host_budget, "host"):
        staging.put(staging.StagedPartition("token", 0, 1), tables[1])
    staging.put(staging.StagedPartition("token", 0, 0), tables[0])
    staging.make_dataset(tight, "token", tables[0].schema, "rows")
    assert tight.state["rows"].collect() == pa.concat_tables(tables)


def test_mistakes_leave_the_session_as_it_was(session):
    session.run(lambda ctx: ctx.state.update(number=1))
    with pytest.raises(KeyError, match=r"no 'absent' in ctx\.state; it has 'number'"):
        from_dataset(session, "absent")
    with pytest.raises(TypeError, match="is a int, not a Dataset"):
        from_dataset(session, "number")
    ddf = frames.cut(frames.everything(50), 2)
    with pytest.raises(TypeError, match="column 'anything', of type object, has no Arrow type"):
        to_dataset(session, ddf[["int8", "anything"]], "number")
    with pytest.raises(ValueError, match="several columns are named 'int8'"):
        to_dataset(session, ddf[["int8", "int8"]], "number")
    with pytest.raises(TypeError, match=r"must be a spanmem\.Session"):
        to_dataset(None, ddf[["int8"]], "number")
    assert session.run(lambda ctx: ctx.state) == [{"number": 1}] * 2


def test_a_rank_that_dies_is_an_error_and_no_wait(clusters, tmp_path):
    def read(number):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return frames.numbered(number)

    ddf = dd.from_map(read, range(4), meta=frames.numbered(0)[:0])
    with (
        (client := clusters("plain")).as_current(),
        sm.Session(client=client, device="cpu") as session,
    ):
        to_dataset(session, dd.from_map(frames.numbered, range(2)), "before")
        before = from_dataset(session, "before")
        with pytest.raises(RuntimeError, match="Dask worker"):
            to_dataset(session, ddf, "lost")
        with pytest.raises(RuntimeError, match="has gone"):
            before.compute()
