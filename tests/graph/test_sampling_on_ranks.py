import numpy as np
import pytest

import spanmem as sm
from tests.graph.reference_sampler import check, graph_of, plain
from tests.graph.test_sampling import EDGES, RULES, SEEDS
from tests.store.arrays import LAYOUTS, LOCATIONS, on


def draw_all(graph, ctx, rank):
    """Each rank has its own seeds and random seed, and the second has none."""
    own, found = slice(0, 0) if rank == 1 else slice(rank, None), []
    for rule in RULES.values():
        options = {name: v[own] if name == "seed_times" else v for name, v in rule.items()}
        found.append(graph.sample(on(ctx, SEEDS[own]), [4, 2], rank, **options))
    found.append(graph.sample_blocks(SEEDS[own], [-1, 70], rank, edge_ids=False, check=False))
    return plain(found)


def draw_in(ctx, layout, location):
    with graph_of(ctx, EDGES, layout=layout, location=location) as graph:
        return draw_all(graph, ctx, ctx.rank)


def draw_alone(ctx, ranks):
    with graph_of(ctx, EDGES) as graph:
        return [draw_all(graph, ctx, rank) for rank in range(ranks)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout", "location"),
    [(2, layout, location) for layout in LAYOUTS[:3] for location in LOCATIONS]
    + [(1, "auto", "cpu"), (1, "auto", "disk"), (4, "auto", "auto"), (4, "hierarchy", "auto")],
)
def test_a_sample_is_the_same_wherever_the_graph_lies(sessions, device, ranks, layout, location):
    (wanted,) = sessions(device, 1).run(draw_alone, ranks)
    equal = sessions(device, ranks).run(draw_in, layout, location) == wanted
    assert equal


def csr_of(ctx, layout, change=None, **options):
    order = np.argsort(EDGES.dst, kind="stable")
    offsets = np.append(0, np.bincount(EDGES.dst, minlength=300).cumsum())
    columns = [offsets, EDGES.src[order], EDGES.weights[order]]
    if change:
        columns[change[0]][change[1]] = change[2]
    tensors = []
    for values in columns:
        whole = sm.DistTensor(len(values) + 5, values.dtype, layout, **options)
        whole.scatter(np.arange(len(values)) + 3, values)
        tensors.append(whole[3:-2])
    sm.barrier()
    return sm.Graph.from_csr(*tensors[:2], weights=tensors[2]), order


@pytest.mark.parametrize("layout", ["chunked", "distributed", "cached"])
def test_a_callers_own_tensors_may_be_cut_anywhere(pair, layout):
    def job(ctx):
        cached = {"location": "disk", "cache": 0.5} if layout == "cached" else {}
        graph, order = csr_of(ctx, "auto" if cached else layout, **cached)
        for weighted in False, True:
            if weighted and layout != "chunked":
                with pytest.raises(ValueError, match="distributed or cached"):
                    graph.sample(SEEDS, [3], weighted=True)
                continue
            found = graph.sample(SEEDS[ctx.rank :], [3, -1], weighted=weighted)
            found.edge_ids[:] = order[found.edge_ids]
            check(found, EDGES, SEEDS[ctx.rank :], [3, -1], weighted=weighted)

    pair.run(job)


@pytest.mark.parametrize("layout", ["auto", "distributed"])
def test_wrong_tensors_raise_on_all_ranks(pair, layout):
    def job(ctx):
        seeds = np.arange(300 * ctx.rank)
        for change, error, words in (
            ((0, 7, -1), ValueError, "offsets of node [67] "),
            ((0, 300, 4001), ValueError, "offsets of node 299 "),
            ((1, 100, 300), IndexError, "not below 300"),
            ((1, 100, -1), IndexError, "negative"),
            *[((2, 9, bad), ValueError, "weight") for bad in (-1, np.nan, np.inf)],
        ):
            graph, _ = csr_of(ctx, layout, change)
            with pytest.raises(error, match=words):
                graph.sample(seeds, [-1, 2], weighted=change[0] == 2)
        assert sm.all_gather(ctx.rank) == [0, 1]

    pair.run(job)


@pytest.mark.parametrize("layout", ["auto", "distributed"])
def test_one_ranks_bad_arguments_raise_on_all(pair, layout):
    def job(ctx):
        with graph_of(ctx, EDGES, layout=layout) as graph:
            with pytest.raises(IndexError, match="seed 300 "):
                graph.sample(on(ctx, np.array([1, 299 + ctx.rank])), [2])
            with pytest.raises(ValueError, match="fanout"):
                graph.sample([1], [-1 - ctx.rank])
            if layout == "distributed":
                with pytest.raises(ValueError, match="all must give the same"):
                    graph.sample([1], [2] * (1 + ctx.rank))
            check(graph.sample(SEEDS, [2]), EDGES, SEEDS, [2])

    pair.run(job)


@pytest.mark.parametrize(("layout", "checked"), [("continuous", True), ("auto", False)])
def test_a_rank_samples_a_mapped_graph_alone(pair, layout, checked):
    def job(ctx):
        with graph_of(ctx, EDGES, layout=layout) as graph:
            if ctx.rank:
                check(graph.sample(SEEDS, [3, 3], check=checked), EDGES, SEEDS, [3, 3])
                with pytest.raises(IndexError):
                    graph.sample([-1], [3], check=checked)
            sm.barrier()

    pair.run(job)


def test_a_rank_that_fails_ends_the_others_sample(pair):
    def job(ctx):
        with graph_of(ctx, EDGES, layout="distributed") as graph:
            if ctx.rank:
                raise KeyError("gone")
            with pytest.raises(sm.RankFailed):
                graph.sample(SEEDS, [3, 3])

    with pytest.raises((KeyError, sm.RankFailed), match="gone"):
        pair.run(job)
