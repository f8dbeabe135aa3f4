import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests.store.arrays import on

BUYS, SOLD = ("user", "buys", "item"), ("item", "sold", "user")


@pytest.mark.parametrize("location", ["cuda", "disk"])
def test_bad_arguments_are_named_and_leave_the_graph_usable(ctx, location):
    with sm.Graph.from_edges([1, 2], [0, 0], 3, [1, 1], [0, 0], location=location) as graph:
        for options, error, words in (
            ({"seeds": on(ctx, np.array([0, 3]))}, IndexError, "seed 3 is not one of .* 3 nodes"),
            ({"seeds": [-2], "disjoint": True}, IndexError, "seed -2 "),
            ({"seeds": np.array([1 << 63], np.uint64)}, IndexError, "9,223,372,036,854,775,808"),
            ({"seeds": [0.5]}, TypeError, "integers"),
            ({"seeds": np.array([True])}, TypeError, "integers"),
            ({"seeds": [[0]]}, ValueError, "one dimension"),
            ({"seeds": {"a": [0]}}, TypeError, "no node types"),
            ({"fanouts": 3}, TypeError, "for each hop"),
            ({"fanouts": [2.0]}, TypeError, "whole number"),
            ({"fanouts": [-2]}, ValueError, "not -2"),
            ({"seed": "x"}, TypeError, "seed must be"),
            ({"seed_times": [1, 2]}, ValueError, "1 seeds, but seed_times has shape"),
            ({"seed_times": [np.nan]}, ValueError, "NaN"),
            ({"seed_times": ["noon"]}, TypeError, "numbers"),
            ({"temporal_strategy": "first"}, ValueError, "'first'"),
            ({"temporal_strategy": "last"}, ValueError, "needs seed_times"),
        ):
            with pytest.raises(error, match=words):
                graph.sample(**{"seeds": [0], "fanouts": [2]} | options)
            assert graph.sample([0], [2]).nodes.tolist() == [0, 1, 2]


def test_what_a_graph_lacks(ctx):
    with sm.Graph.from_edges([0], [0], (1, 1)) as graph:
        with pytest.raises(ValueError, match="no weights"):
            graph.sample([0], [1], weighted=True)
        with pytest.raises(ValueError, match="no times"):
            graph.sample([0], [1], seed_times=[0])
        with pytest.raises(ValueError, match="bipartite graph has one hop"):
            graph.sample([0], [1, 1])


def test_unknown_types(ctx):
    with sm.HeteroGraph.from_edges({BUYS: ([2], [4]), SOLD: ([], [])}) as graph:
        for seeds, fanouts, error, words in (
            ([0], [1], TypeError, "dict by node type"),
            ({"shop": [0]}, [1], KeyError, "'shop', but the graph has 'user', 'item'"),
            ({"item": [4], "user": [3]}, [1], IndexError, "3 nodes of type 'user'"),
            ({"item": [0]}, {BUYS: [1], SOLD: [1], ("a", "b", "c"): [1]}, KeyError, "'b'"),
            ({"item": [0]}, {BUYS: [1]}, ValueError, "lacks edge type"),
            ({"item": [0]}, {BUYS: [1], SOLD: [1, 1]}, ValueError, "as many"),
        ):
            with pytest.raises(error, match=words):
                graph.sample(seeds, fanouts)
        found = graph.sample({"item": [4]}, [1, 1])
    assert found.nodes["user"].tolist() == [2] and found.row[SOLD].tolist() == []


def test_a_closed_graph_is_not_read(ctx):
    graph = sm.Graph.from_edges([1], [0])
    weighted = graph.with_weights([1.0])
    assert weighted.sample([0], [1]).nodes.tolist() == [0, 1]
    graph.close()
    for each in graph, weighted:
        with pytest.raises(ValueError, match="closed"):
            each.sample([0], [1])


@pytest.mark.parametrize("location", ["auto", "disk"])
def test_a_bad_weight_is_found_far_beyond_the_edges_that_would_be_enough(ctx, location):
    def tensor(values, location="auto"):
        made = sm.DistTensor(len(values), values.dtype, location=location)
        made.scatter(np.arange(len(values)), values)
        return made

    weights = np.ones(4000, np.float32)
    weights[[900, 3900]] = np.nan, -1
    offsets, sources = tensor(np.array([0, 1000, 4000])), tensor(np.zeros(4000, np.int32), location)
    graph = sm.Graph.from_csr(offsets, sources, weights=tensor(weights))
    for node in 0, 1:
        for fanout, replace in (3, False), (40, False), (3, True):
            with pytest.raises(ValueError, match=f"node {node} has an edge whose weight"):
                graph.sample([node], [fanout], weighted=True, replace=replace)


@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[s]", "u8"])
def test_times_that_might_be_misread_are_refused(ctx, dtype):
    times = np.array([1], dtype)
    with sm.Graph.from_edges([0], [0], times=np.array([5], "M8[s]")) as graph:
        with pytest.raises(TypeError, match="seed_times"):
            graph.sample([0], [1], seed_times=times)
        with pytest.raises(TypeError, match="link_times"):
            graph.sample_links([0], [0], [1], link_times=times)
        with pytest.raises(TypeError, match="node_times"):
            graph.sample_links([0], [0], [1], link_times=[1], node_times=(None, times))


def test_edge_types_must_count_time_in_one_unit(ctx):
    def from_datasets(*types):
        tables = (pa.table({"src": [0], "dst": [0], "at": pa.array([1], t)}) for t in types)
        datasets = dict(zip((BUYS, SOLD), map(sm.from_arrow, tables), strict=True))
        return sm.HeteroGraph.from_datasets(datasets, times="at")

    times = {BUYS: np.array([1], "M8[s]"), SOLD: np.array([1], "M8[ms]")}
    with pytest.raises(ValueError, match=r"\[s\] for .*buys.*\[ms\] for .*sold"):
        sm.HeteroGraph.from_edges(dict.fromkeys(times, ([0], [0])), times=times)
    for other in pa.timestamp("us"), pa.date32():
        with pytest.raises(ValueError, match="one unit"):
            from_datasets(pa.timestamp("ns"), other)
    with from_datasets(pa.timestamp("ns"), pa.timestamp("ns", "UTC")) as graph:
        assert graph.num_edges == {BUYS: 1, SOLD: 1}
