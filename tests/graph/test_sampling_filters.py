"""Strict and windowed times, and excluded links."""

import math
from dataclasses import replace

import numpy as np
import pytest

import spanmem as sm
from tests.graph.edge_lists import Edges
from tests.graph.reference_sampler import check, check_chances, check_typed, graph_of, plain
from tests.graph.test_sampling import EDGES, HUB, RULES, SEEDS, TIMES
from tests.graph.test_sampling_on_ranks import csr_of
from tests.store.arrays import LAYOUTS, host, on

BUYS, BOUGHT = ("user", "buys", "item"), ("item", "bought", "user")
KNOWS, KNOWN = ("user", "knows", "user"), ("user", "known", "user")
LEAST, MOST = -(2**63), 2**63 - 1


def without(edges, src, dst):
    """Moves the links' edges to a target that does not exist, so that all edges keep their ids."""
    links = set(zip(plain(src), plain(dst), strict=True))
    gone = [link in links for link in zip(edges.src.tolist(), edges.dst.tolist(), strict=True)]
    return replace(edges, dst=np.where(gone, -1, edges.dst))


def some_links(seed):
    """A third of the edges, in no order, and a link that is perhaps no edge."""
    chosen = np.random.default_rng(seed).permutation(len(EDGES.src))[: len(EDGES.src) // 3]
    return np.append(EDGES.src[chosen], 299), np.append(EDGES.dst[chosen], 299)


def filtered(rule):
    options = dict(RULES[rule])
    if "seed_times" in options:
        options |= {"strict_time": True, "time_window": 9}
    return options


@pytest.mark.kernels
@pytest.mark.parametrize("rule", RULES)
def test_a_sample_is_one_of_the_graph_without_the_links(ctx, rule):
    src, dst = some_links(0)
    links, rest, options = (on(ctx, src), on(ctx, dst)), without(EDGES, src, dst), filtered(rule)
    with graph_of(ctx, EDGES) as graph:
        for fanouts in [4, 3], [-1, 1], [70]:
            for sample in graph.sample, graph.sample_blocks:
                found = sample(on(ctx, SEEDS), fanouts, 1, exclude_links=links, **options)
                check(found, rest, SEEDS, fanouts, **options)
        none = graph.sample(SEEDS, [4, 3], 1, exclude_links=([], []), **options)
        assert plain(none) == plain(graph.sample(SEEDS, [4, 3], 1, **options))


@pytest.mark.kernels
@pytest.mark.parametrize("fanout", [3, 40])
@pytest.mark.parametrize("again", [False, True])
def test_the_other_edges_of_a_hub_are_drawn_evenly(ctx, fanout, again):
    src = np.arange(3000) % 100  # more edges than one warp takes
    links = np.stack([np.arange(0, 100, 2), np.zeros(50, int)])
    with sm.Graph.from_edges(src, np.zeros_like(src), ctx=ctx) as graph:
        found = graph.sample(
            [0] * 200, [fanout], 1, replace=again, disjoint=True, exclude_links=links
        )
    assert found.num_sampled_edges == [200 * fanout]
    check_chances(np.bincount(src[found.edge_ids], minlength=100), np.arange(100) % 2)


def is_in_time(time, limit, strict, window):
    if isinstance(time, float) or isinstance(limit, float):
        time, limit = float(time), float(limit)
    in_window = window in (None, math.inf) or time >= limit - window
    return in_window and (time < limit if strict else time <= limit)


@pytest.mark.kernels
@pytest.mark.parametrize("location", ["auto", "disk"])
def test_extreme_times(ctx, location):
    whole = [LEAST, LEAST + 1, -2, -1, 0, 1, 2, 2**53, 2**53 + 1, MOST - 1, MOST]
    real = [-math.inf, -1e308, -1.5, -0.0, 0.0, 0.5, 2.0, 2.0**53, 2.0**63, 1e308, math.inf]
    zeros = np.zeros(len(whole), np.int64)
    for times in whole, real:
        with sm.Graph.from_edges(zeros, zeros, times=times, location=location, ctx=ctx) as graph:
            for limits in whole, real:
                for window in None, 0, 1, 2.0, MOST, 2**64 - 2, 2**70, math.inf:
                    for strict in False, True:
                        options = {"strict_time": strict, "time_window": window}
                        found = graph.sample(zeros, [-1], seed_times=limits, **options)
                        exact = int(window) if window == 2 else window
                        assert list(zip(found.col, found.edge_ids, strict=True)) == [
                            (seed, edge)
                            for seed, limit in enumerate(limits)
                            for edge, time in enumerate(times)
                            if is_in_time(time, limit, strict, exact)
                        ]


def test_a_window_may_have_a_fraction(ctx):
    with graph_of(ctx, EDGES) as graph:
        for times in TIMES, TIMES + 0.5:
            options = {"seed_times": times, "time_window": np.float32(2.5)}
            check(graph.sample(SEEDS, [-1], **options), EDGES, SEEDS, [-1], **options)


def draw_filtered(graph, ctx, rank):
    """Each rank has its own links and type of times, and the third has no links."""
    src, dst = some_links(rank) if rank != 2 else ([], [])
    found = []
    for rule in "uniform", "weighted-replace", "last":
        options = filtered(rule)
        if rule == "last" and rank == 1:
            options["seed_times"] = TIMES + 0.5
        found.append(
            graph.sample(on(ctx, SEEDS), [4, 2], rank, exclude_links=(src, dst), **options)
        )
        check(found[-1], without(EDGES, src, dst), SEEDS, [4, 2], **options)
    return plain(found)


def draw_in(ctx, layout, location):
    with graph_of(ctx, EDGES, layout=layout, location=location) as graph:
        return draw_filtered(graph, ctx, ctx.rank)


def draw_alone(ctx, ranks):
    with graph_of(ctx, EDGES) as graph:
        return [draw_filtered(graph, ctx, rank) for rank in range(ranks)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout", "location"),
    [(2, layout, location) for layout in LAYOUTS[:3] for location in ("auto", "disk")]
    + [(2, "distributed", "cpu"), (1, "auto", "disk"), (4, "hierarchy", "auto")],
)
def test_each_rank_loses_its_own_links_wherever_the_graph_lies(
    sessions, device, ranks, layout, location
):
    (wanted,) = sessions(device, 1).run(draw_alone, ranks)
    equal = sessions(device, ranks).run(draw_in, layout, location) == wanted
    assert equal


def test_links_are_excluded_from_a_callers_tensors_if_they_are_mapped(pair):
    def job(ctx):
        links = some_links(ctx.rank)
        graph, order = csr_of(ctx, "chunked")
        found = graph.sample(SEEDS, [3, -1], exclude_links=links)
        found.edge_ids[:] = order[found.edge_ids]
        check(found, without(EDGES, *links), SEEDS, [3, -1])
        graph, _ = csr_of(ctx, "distributed")
        with pytest.raises(ValueError, match="distributed or cached"):
            graph.sample(SEEDS, [3], exclude_links=links)

    pair.run(job)


def test_one_ranks_bad_links_raise_on_all(pair):
    def job(ctx):
        with graph_of(ctx, EDGES, layout="distributed") as graph:
            with pytest.raises(IndexError, match="has node 300"):
                graph.sample([1], [2], exclude_links=([0], [299 + ctx.rank]))
            with pytest.raises(ValueError, match="all must give the same"):
                graph.sample([1], [2], exclude_links=([0], [1]) if ctx.rank else None)
            check(graph.sample(SEEDS, [2]), EDGES, SEEDS, [2])

    pair.run(job)


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_predicted_link_leaves_no_trace(ctx, disjoint):
    """Nodes 0 and 1 are joined twice each way, and have the neighbours 2 and 3."""
    src, dst = [0, 0, 1, 1, 2, 3], [1, 1, 0, 0, 0, 1]
    with (
        sm.Graph.from_edges(src, dst, ctx=ctx) as graph,
        sm.Graph.from_edges(src[4:], dst[4:], ctx=ctx) as rest,
    ):
        options = {"fanouts": [1, 1], "seed": 3, "disjoint": disjoint, "edge_ids": False}
        ends = on(ctx, np.array([0])), on(ctx, np.array([1]))
        found = graph.sample_links(*ends, exclude="links_and_reverses", **options)
        assert plain(found.sample) == plain(rest.sample_links(*ends, **options).sample)
        found = graph.sample_links(*ends, [-1, -1], exclude="links", disjoint=disjoint)
        assert set(host(found.sample.edge_ids).tolist()) == {2, 3, 4, 5}


def test_links_take_strict_times_and_a_window(ctx):
    with sm.Graph.from_edges([1] * 5, [0] * 5, times=range(5), ctx=ctx) as graph:
        found = graph.sample_links([1], [0], [-1], link_times=[3], strict_time=True, time_window=2)
        assert found.sample.edge_ids.tolist() == [1, 2]


@pytest.fixture
def shop(ctx):
    buys, knows = Edges.random(60, 8, 5), Edges.random(50, 8, seed=1)
    edges = {BUYS: buys, BOUGHT: Edges(buys.dst, buys.src)}
    edges |= {KNOWS: knows, KNOWN: Edges(knows.dst, knows.src)}
    pairs = {name: (each.src, each.dst) for name, each in edges.items()}
    with sm.HeteroGraph.from_edges(pairs, {"user": 8, "item": 5}, ctx=ctx) as graph:
        yield graph, edges


@pytest.mark.parametrize(
    ("forward", "reverse"), [(BUYS, None), (BUYS, BOUGHT), (KNOWS, KNOWN), (KNOWS, KNOWS)]
)
def test_links_and_reverses_of_several_types(shop, forward, reverse):
    graph, edges = shop
    src, dst = edges[forward].src[:6], edges[forward].dst[:6]
    exclude = "links_and_reverses" if reverse else "links"
    found = graph.sample_links(
        src, dst, [-1, 3], edge_type=forward, exclude=exclude, reverse_edge_type=reverse
    ).sample
    edges[forward] = without(edges[forward], src, dst)
    if reverse:
        edges[reverse] = without(edges[reverse], dst, src)
    seeds = {kind: ids[: found.num_sampled_nodes[kind][0]] for kind, ids in found.nodes.items()}
    check_typed(found, edges, seeds, {name: [-1, 3] for name in edges})


def test_the_only_type_among_some_nodes_is_its_own_reverse(shop):
    graph, edges = shop
    src, dst = edges[KNOWS].src[:6], edges[KNOWS].dst[:6]
    found = sm.HeteroGraph({KNOWS: graph[KNOWS]}).sample_links(
        src, dst, [-1], edge_type=KNOWS, exclude="links_and_reverses"
    )
    rest = without(without(edges[KNOWS], src, dst), dst, src)
    check_typed(found.sample, {KNOWS: rest}, {"user": np.union1d(src, dst)}, {KNOWS: [-1]})


def test_bad_filters_are_refused(ctx, shop):
    timed, both = {"seed_times": [0]}, {"exclude": "links_and_reverses"}
    with graph_of(ctx, EDGES) as graph:
        for error, words, options in (
            (ValueError, "need a time", {"strict_time": True}),
            (ValueError, "need a time", {"time_window": 0}),
            (ValueError, "from 0 up", {"time_window": -1, **timed}),
            (ValueError, "from 0 up", {"time_window": math.nan, **timed}),
            (TypeError, "graph's unit", {"time_window": np.timedelta64(1, "D"), **timed}),
            (TypeError, "pair of arrays", {"exclude_links": {BUYS: ([0], [0])}}),
            (TypeError, "integers", {"exclude_links": ([0.5], [0])}),
            (ValueError, "2 sources, but 1", {"exclude_links": ([0, 1], [0])}),
            (IndexError, "has node -1", {"exclude_links": ([-1], [0])}),
        ):
            with pytest.raises(error, match=words):
                graph.sample([HUB], [2], **options)
        with pytest.raises(KeyError, match="no edge types"):
            graph.sample_links([0], [0], reverse_edge_type=BOUGHT, **both)
    graph, _ = shop
    for error, words, options in (
        (ValueError, "must be one of", {"edge_type": BUYS, "exclude": True}),
        (ValueError, "needs a reverse_edge_type", {"edge_type": BUYS, **both}),
        (ValueError, "needs a reverse_edge_type", {"edge_type": KNOWS, **both}),
        (KeyError, "from 'item' to", {"edge_type": BUYS, "reverse_edge_type": KNOWS, **both}),
        (ValueError, "needs exclude=", {"edge_type": BUYS, "reverse_edge_type": BOUGHT}),
    ):
        with pytest.raises(error, match=words):
            graph.sample_links([0], [0], [2], **options)
    with pytest.raises(TypeError, match="dict by edge type"):
        graph.sample({"user": [0]}, [2], exclude_links=([0], [0]))
