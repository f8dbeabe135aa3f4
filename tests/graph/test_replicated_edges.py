"""Edges that could be read in two ways are refused."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spanmem as sm
from tests.graph.edge_lists import Edges, check_graph, everything
from tests.store.file_checks import refused

KNOWS, LIKES = ("user", "knows", "user"), ("user", "likes", "user")


def test_the_same_edges_on_every_rank(pair):
    def job(ctx):
        xp = ctx.runtime.gpu.cupy if ctx.device == "cuda" else np
        edges = Edges.random(3001, 200)
        src, dst, weights, times = edges.src, edges.dst, edges.weights, edges.times
        ends, words = (
            (xp.asarray(src), xp.asarray(dst)),
            "the same edges.*3,001 each.*replicated=True",
        )
        refused(ValueError, words, sm.Graph.from_edges, *ends)
        refused(ValueError, words, sm.HeteroGraph.from_edges, {KNOWS: ends})

        attrs = {"place": np.arange(3001)}
        with sm.Graph.from_edges(
            *ends, 200, weights, times, edge_attrs=attrs, replicated=True
        ) as graph:
            check_graph(graph, edges, 200)
            assert everything(graph.edge_attrs["place"]).tolist() == list(range(3001))
        with sm.HeteroGraph.from_edges({KNOWS: ends}, replicated=False) as graph:
            assert graph.num_edges == {KNOWS: 6002}

        last_differs = np.append(dst[:-1], ctx.rank)
        refused(ValueError, "different", sm.Graph.from_edges, src, last_differs, replicated=True)
        with sm.Graph.from_edges(src, last_differs) as graph:
            assert graph.num_edges == 6002
        with sm.Graph.from_edges([], [], 3) as graph:
            assert graph.num_edges == 0

    pair.run(job)


def test_graphs_that_are_put_together_must_count_time_in_one_unit(ctx, tmp_path):
    days = np.array(["2020-01-01"], "datetime64[D]")
    table = pa.table({"src": [0], "dst": [0], "at": pa.array(days)})
    with (
        sm.Graph.from_edges([0], [0], times=days) as from_arrays,
        sm.Graph.from_dataset(sm.from_arrow(table), times="at") as from_table,
        from_table.with_times(days.astype("datetime64[s]")) as in_seconds,
    ):
        assert sm.HeteroGraph({KNOWS: from_arrays, LIKES: from_table}).num_nodes == {"user": 1}
        with pytest.raises(ValueError, match=r"\[D\] for .*knows.*\[s\] for .*one unit"):
            sm.HeteroGraph({KNOWS: from_arrays, LIKES: in_seconds})
        in_seconds.save(tmp_path / "graph")
        with (
            sm.Graph.load(tmp_path / "graph") as loaded,
            pytest.raises(ValueError, match="one unit"),
        ):
            sm.HeteroGraph({KNOWS: from_arrays, LIKES: loaded})


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_pandas_times_with_a_zone_keep_their_unit(ctx, unit):
    times = pd.Series(pd.to_datetime([1_700_000_000, 1_700_000_001], unit=unit, utc=True))
    times = times.dt.as_unit(unit).dt.tz_convert("Asia/Tokyo")
    with sm.Graph.from_edges([1, 2], [0, 0], times=times) as graph:
        sample = graph.sample([0], [-1], seed_times=times[:1].astype("int64").to_numpy())
    assert sample.nodes.tolist() == [0, 1]


@pytest.mark.slow
def test_a_launched_process_builds_alone_only_from_all_the_edges(device, tmp_path):
    script = """
import sys, pytest, spanmem as sm
kind, ends = ("user", "knows", "user"), ([0, 1], [1, 2])
rows = sm.from_arrow({"src": ends[0], "dst": ends[1], "cost": [5, 6]})
sm.Graph.from_dataset(rows, renumber=True, edge_attrs=["cost"]).save(sys.argv[1])
pytest.MonkeyPatch().setenv("WORLD_SIZE", "2")
for build, given in (
    (sm.Graph.from_edges, ends),
    (sm.Graph.from_dataset, [rows]),
    (sm.HeteroGraph.from_edges, [{kind: ends}]),
    (sm.HeteroGraph.from_datasets, [{kind: rows}]),
):
    with pytest.raises(RuntimeError, match=r"one of 2.*sm.init"):
        build(*given)
whole = sm.Graph.from_edges(*ends, edge_attrs={"cost": [5, 6]}, replicated=True)
for graph in whole, sm.Graph.load(sys.argv[1]):
    found = graph.with_times([0, 0]).sample([2], [1, 1], seed_times=[0])
    print(graph.edge_attrs["cost"].gather(found.edge_ids).tolist())
"""
    variables = os.environ | {"SPANMEM_DEVICE": device, "RANK": "0", "WORLD_SIZE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "g"], env=variables)
    assert printed.splitlines() == [b"[6, 5]"] * 2
