"""Each of many nodes has the same edges, and a stream of its own, so one sample is many trials."""

import itertools
from collections import Counter

import numpy as np
import pytest

import spanmem as sm
from tests.graph.reference_sampler import check_chances


def trials(degree, fanout, count, weights=None, times=None, **options):
    """A row for each trial, of which of a node's edges were drawn."""
    columns = [None if each is None else np.tile(each, count) for each in (weights, times)]
    dst = np.repeat(np.arange(count), degree)
    if times is not None:
        options["seed_times"] = np.zeros(count)
    with sm.Graph.from_edges(dst, dst, count, *columns) as graph:
        found = graph.sample(np.arange(count), [fanout], 11, weights is not None, **options)
    return found.edge_ids.reshape(count, fanout) % degree


def check_sets(drawn, weights):
    """Against drawing one after the other, each in proportion among those that are left."""
    chances, whole = Counter(), sum(weights)
    for order in itertools.permutations(range(len(weights)), drawn.shape[1]):
        taken = np.array(weights)[list(order)]
        chances[frozenset(order)] += np.prod(taken / (whole - taken.cumsum() + taken))
    counts = Counter(map(frozenset, drawn.tolist()))
    assert counts.keys() <= chances.keys()
    check_chances([counts[each] for each in chances], list(chances.values()))


def test_uniform_sets_are_equally_likely(ctx):
    check_sets(trials(7, 3, 6000), [1] * 7)


def test_weighted_sets_follow_the_weights(ctx):
    weights = [1.0, 0.0, 2.0, 5.0, 0.5, 3.0]
    check_sets(trials(6, 3, 8000, weights), weights)


def test_sets_within_a_time_are_equally_likely(ctx):
    check_sets(trials(7, 2, 4000, times=[0, 1, -3, -1, 9, 0, -1]), [1, 0, 1, 1, 0, 1, 1])


@pytest.mark.parametrize(("degree", "fanout"), [(100, 64), (66, 65), (130, 70), (1000, 200)])
def test_large_fanouts_favour_no_edge_and_no_gap(ctx, degree, fanout):
    drawn = trials(degree, fanout, 600_000 // degree)
    check_chances(np.bincount(drawn.reshape(-1), minlength=degree), [1] * degree)
    gaps = (drawn[:, 1::2] - drawn[:, :-1:2]) % degree
    check_chances(np.bincount(gaps.reshape(-1), minlength=degree), [0] + [1] * (degree - 1))


@pytest.mark.parametrize("weights", [None, [1.0, 0.0, 2.0, 5.0]])
def test_draws_with_replacement_are_independent(ctx, weights):
    drawn, chances = trials(4, 2, 4000, weights, replace=True), weights or [1] * 4
    check_chances(np.bincount(drawn @ [4, 1], minlength=16), np.outer(chances, chances).reshape(-1))


@pytest.mark.parametrize("degree", [100, 2500])
@pytest.mark.parametrize("replace", [False, True])
def test_weights_hold_over_long_runs_of_edges(ctx, degree, replace):
    weights = np.arange(degree) % 5 * (1.0 + np.arange(degree) * 2 // degree)
    drawn = trials(degree, 1, 400, weights, replace=replace).reshape(-1)
    groups = np.arange(degree) % 5 + np.arange(degree) * 2 // degree * 5
    check_chances(np.bincount(groups[drawn], minlength=10), np.bincount(groups, weights))


def test_seeds_and_hops_are_independent(ctx):
    with sm.Graph.from_edges([0] * 4, [0] * 4) as graph:
        pairs = [graph.sample_blocks([0], [1, 1], seed) for seed in range(400)]
    drawn = [4 * int(outer.edge_ids[0]) + int(inner.edge_ids[0]) for outer, inner in pairs]
    check_chances(np.bincount(drawn, minlength=16), [1] * 16)


@pytest.mark.parametrize("location", ["auto", "disk"])
def test_disjoint_subgraphs_of_one_node_are_independent(ctx, location):
    seeds, edges = np.zeros(2000, np.int64), [0] * 4
    with sm.Graph.from_edges(edges, edges, times=edges, location=location) as graph:
        for options in {"disjoint": True}, {"seed_times": seeds}:
            pairs = graph.sample(seeds, [1], 3, **options).edge_ids.reshape(-1, 2)
            check_chances(np.bincount(pairs @ [4, 1], minlength=16), [1] * 16)
