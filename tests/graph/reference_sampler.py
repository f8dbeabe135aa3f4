"""What a sample must be, worked out from the list of edges with no kernel."""

import math
from collections import defaultdict

import numpy as np

import spanmem as sm
from tests.graph.edge_lists import Edges
from tests.store.arrays import host


def skewed(nodes=300, count=4000, seed=0):
    """Degrees from none to hundreds, with repeated edges, equal times and weights of 0."""
    rng = np.random.default_rng(seed)
    src, dst = rng.integers(0, nodes, count), (rng.random(count) ** 4 * nodes * 0.9).astype(int)
    weights = rng.random(count, np.float32) * (rng.random(count) < 0.8)
    return Edges(src, rng.permutation(nodes)[dst], weights, rng.integers(-20, 20, count))


def graph_of(ctx, edges, nodes=300, **options):
    return sm.Graph.from_edges(**edges.share(ctx), num_nodes=nodes, ctx=ctx, **options)


def plain(found):
    """A sample, blocks, or any field of them, as lists that can be compared and pickled."""
    if isinstance(found, list | tuple):
        return [plain(each) for each in found]
    if isinstance(found, dict):
        return {key: plain(value) for key, value in found.items()}
    if hasattr(found, "edge_index"):
        return plain(vars(found))
    return host(found).tolist() if hasattr(found, "shape") else found


def check(found, edges, seeds, fanouts, **options):
    """For a `Graph`, as if it had one type of each."""

    def typed(each):
        of_edges = {"edge_index", "edge_ids", "num_sampled_edges"}
        return {k: v if v is None else {KIND if k in of_edges else "n": v} for k, v in each.items()}

    if (times := options.get("seed_times")) is not None:
        options["seed_times"] = {"n": times}
    found = [*map(typed, plain(found))] if isinstance(found, list) else typed(plain(found))
    check_typed(found, {KIND: edges}, {"n": seeds}, {KIND: fanouts}, **options)


KIND = ("n", "to", "n")


def check_typed(found, edges, seeds, fanouts, seed_times=None, disjoint=False, **rule):
    """Replays the hops: each target has the right number of its own eligible edges, and each new
    source is appended when it is first met.
    """
    found, disjoint = plain(found), disjoint or seed_times is not None
    blocks, nodes, limits = isinstance(found, list), defaultdict(list), []
    for kind, ids in plain(seeds).items():
        first = sum(map(len, nodes.values()))
        nodes[kind] = [((first + i) * disjoint, node) for i, node in enumerate(ids)]
        limits += plain(seed_times[kind]) if seed_times else [math.inf] * len(ids)
    places, starts, done = defaultdict(dict), defaultdict(int), defaultdict(int)
    for kind, keys in nodes.items():
        places[kind] = {key: place for place, key in reversed(list(enumerate(keys)))}
    for hop in range(len(next(iter(fanouts.values())))):
        layer = found[-1 - hop] if blocks else found
        stops = {kind: len(nodes[kind]) for kind in layer["nodes"]}
        for name, given in edges.items():
            rows, cols, ids = *layer["edge_index"][name], layer["edge_ids"][name]
            if not blocks:
                part = slice(done[name], done[name] + layer["num_sampled_edges"][name][hop])
                rows, cols, ids, done[name] = rows[part], cols[part], ids[part], part.stop
            assert cols == sorted(cols)
            drawn, known, sources = defaultdict(list), places[name[0]], nodes[name[0]]
            for row, col, edge in zip(rows, cols, ids, strict=True):
                drawn[col].append(edge)
                key = nodes[name[2]][col][0], int(given.src[edge])
                if known.setdefault(key, len(sources)) == len(sources):
                    sources.append(key)
                assert known[key] == row
            for col in range(starts[name[2]], stops[name[2]]):
                batch, node = nodes[name[2]][col]
                limit = limits[batch] if seed_times else None
                _check_draws(drawn.pop(col, []), given, node, limit, fanouts[name][hop], **rule)
            assert not drawn
        if blocks:
            assert layer["num_targets"] == stops
            _check_nodes(layer, nodes, disjoint)
        else:
            starts = stops
            assert {k: sum(n[: hop + 1]) for k, n in layer["num_sampled_nodes"].items()} == stops
    if not blocks:
        _check_nodes(found, nodes, disjoint)
        for name, (rows, _) in found["edge_index"].items():
            assert len(rows) == done[name] == sum(found["num_sampled_edges"][name])
        for kind, counts in found["num_sampled_nodes"].items():
            assert sum(counts) == len(nodes[kind])


def _check_nodes(found, nodes, disjoint):
    assert found["nodes"] == {kind: [node for _, node in nodes[kind]] for kind in found["nodes"]}
    batches = {kind: [batch for batch, _ in nodes[kind]] for kind in found["nodes"]}
    assert found["batch"] == (batches if disjoint else None)


def _check_draws(
    drawn,
    edges,
    node,
    limit,
    fanout,
    weighted=False,
    replace=False,
    temporal_strategy="uniform",
    strict_time=False,
    time_window=None,
):
    eligible = np.flatnonzero(edges.dst == node)
    if weighted and edges.weights is not None:
        eligible = eligible[edges.weights[eligible] > 0]
    if timed := limit is not None and edges.times is not None:
        times = edges.times[eligible]
        in_time = times < limit if strict_time else times <= limit
        if time_window is not None:
            in_time &= times >= limit - time_window
        eligible = eligible[in_time]
    if fanout < 0:
        assert drawn == eligible.tolist()
    elif timed and temporal_strategy == "last":
        latest_first = eligible[np.argsort(edges.times[eligible], kind="stable")][::-1]
        assert drawn == sorted(latest_first[:fanout])
    elif replace:
        assert len(drawn) == fanout * bool(len(eligible)) and set(drawn) <= set(eligible)
    else:
        assert len(drawn) == len(set(drawn) & set(eligible)) == min(fanout, len(eligible))


def check_chances(counts, chances):
    """Pearson's test, which right chances fail once in 10,000 seeds (Wilson and Hilferty)."""
    counts, chances = np.asarray(counts), np.asarray(chances, float)
    assert not counts[chances == 0].any()
    expected, counts = chances[chances > 0] / chances.sum() * counts.sum(), counts[chances > 0]
    assert expected.min() >= 5
    freedom = len(counts) - 1
    most = freedom * (1 - 2 / (9 * freedom) + 3.72 * math.sqrt(2 / (9 * freedom))) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < most
