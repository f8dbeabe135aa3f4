import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from tests.graph.edge_lists import Edges
from tests.graph.reference_sampler import check, check_typed, graph_of, plain, skewed
from tests.store.arrays import host, on

EDGES = skewed()
HUB = int(np.bincount(EDGES.dst).argmax())
SEEDS = np.array([HUB, *range(0, 300, 17), HUB, 17])
TIMES = np.arange(len(SEEDS)) * 7 % 45 - 22
RULES = {
    "uniform": {},
    "replace": {"replace": True},
    "disjoint": {"disjoint": True},
    "weighted": {"weighted": True},
    "weighted-replace": {"weighted": True, "replace": True},
    "timed": {"seed_times": TIMES},
    "timed-replace": {"seed_times": TIMES + 0.5, "replace": True},
    "timed-weighted": {"seed_times": TIMES.astype(np.int32), "weighted": True},
    "last": {"seed_times": TIMES, "temporal_strategy": "last", "replace": True},
}


@pytest.fixture
def graph(ctx):
    with graph_of(ctx, EDGES) as graph:
        yield graph


@pytest.mark.kernels
@pytest.mark.parametrize("rule", RULES)
def test_every_hop_draws_the_right_number_of_a_nodes_own_edges(ctx, graph, rule):
    for fanouts in [4, 3, 2], [-1, 0, 1], [70, 1], []:
        for sample in graph.sample, graph.sample_blocks:
            found = sample(on(ctx, SEEDS), fanouts, seed=1, **RULES[rule])
            check(found, EDGES, SEEDS, fanouts, **RULES[rule])


@pytest.mark.slow
@settings(max_examples=40)
@given(data=st.data())
def test_small_graphs_of_several_types(ctx, data):
    def ids(count, most):
        return np.array(data.draw(st.lists(st.integers(0, count - 1), max_size=most)), int)

    counts = {kind: data.draw(st.sampled_from([1, 3, 8, 100_000])) for kind in "abc"}
    rng, hops, edges = np.random.default_rng(0), data.draw(st.integers(1, 3)), {}
    for name in ("a", "x", "a"), ("a", "y", "b"), ("b", "z", "a"), ("b", "w", "a"):
        dst = ids(min(counts[name[2]], 8), 30)
        src = rng.integers(0, min(counts[name[0]], 8), len(dst))
        weights, times = rng.integers(0, 3, len(dst)) / 2, rng.integers(-2, 3, len(dst))
        edges[name] = Edges(src, dst, weights, times / 2 if name[1] == "y" else times)
    edges["b", "w", "a"] = replace(edges["b", "w", "a"], weights=None, times=None)
    fanout = st.lists(st.integers(-1, 3), min_size=hops, max_size=hops)
    fanouts = {name: data.draw(fanout) for name in edges}
    kinds = data.draw(st.permutations("abc"))[: data.draw(st.integers(0, 3))]
    seeds = {kind: ids(min(counts[kind], 9), 5) for kind in kinds}
    rule = dict(data.draw(st.sampled_from(list(RULES.values()))))
    if "seed_times" in rule:
        rule["seed_times"] = {kind: rng.integers(-2, 3, len(seeds[kind])) for kind in seeds}
    columns = [
        {name: values for name, e in edges.items() if (values := getattr(e, role)) is not None}
        for role in ("weights", "times")
    ]
    pairs = {name: (each.src, each.dst) for name, each in edges.items()}
    location = data.draw(st.sampled_from(["cuda", "disk"]))
    with sm.HeteroGraph.from_edges(pairs, counts, *columns, location=location) as graph:
        for sample in graph.sample, graph.sample_blocks:
            check_typed(sample(seeds, fanouts, 3, **rule), edges, seeds, fanouts, **rule)


def test_a_seed_gives_the_same_sample_whatever_came_before(graph):
    first = plain(graph.sample(SEEDS, [5, 5], seed=7))
    graph.sample(np.arange(300), [5, 5])
    assert plain(graph.sample(SEEDS, [5, 5], seed=7)) == first
    assert plain(graph.sample(SEEDS, [5, 5], seed=(1 << 64) - 7)) != first
    assert plain(graph.sample(SEEDS, [5, 5])) != plain(graph.sample(SEEDS, [5, 5]))
    bare = plain(graph.sample(SEEDS, [5, 5], seed=7, edge_ids=False))
    assert bare == first | {"edge_ids": None}


def test_a_nodes_draws_do_not_depend_on_the_other_seeds(graph):
    alone, among = graph.sample([HUB], [9], seed=2), graph.sample(SEEDS, [9], seed=2)
    assert alone.edge_ids.tolist() == among.edge_ids[among.col == 0].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_samples_are_equal_on_a_cpu_and_a_gpu(rule):
    edges, seeds, found = skewed(20_000, 600_000), np.arange(0, 20_000, 7), []
    options = dict(RULES[rule])
    if "seed_times" in options:
        options["seed_times"] = np.resize(options["seed_times"], len(seeds))
    for device in "cpu", "cuda":
        with sm.init(device=device) as ctx, graph_of(ctx, edges, 20_000) as graph:
            calls = graph.sample, graph.sample_blocks
            fanouts = [9, 5], [32, 1], [33], [99]
            samples = [sample(seeds, f, 5, **options) for sample in calls for f in fanouts]
            found.append(plain(samples))
    equal = found[0] == found[1]  # apart, so that pytest prints no lists
    assert equal


@pytest.mark.kernels
@pytest.mark.parametrize("rule", RULES)
def test_nodes_with_thousands_of_edges(ctx, rule):
    edges, options = skewed(12, 12_000), dict(RULES[rule])
    if "seed_times" in options:
        options["seed_times"] = options["seed_times"][:12]
    with graph_of(ctx, edges, 12) as graph:
        for fanout in 3, 32, 700, -1:
            found = graph.sample(np.arange(12), [fanout], 0, **options)
            check(found, edges, np.arange(12), [fanout], **options)


def test_only_edges_with_weight_are_drawn(ctx):
    with sm.Graph.from_edges([1, 2, 3, 4], [0] * 4, weights=[0, 1, 0, 2]) as graph:
        for seed in range(5):
            assert graph.sample([0], [3], seed, weighted=True).nodes.tolist() == [0, 2, 4]
            drawn = graph.sample([0], [30], seed, weighted=True, replace=True)
            assert set(drawn.edge_ids.tolist()) == {1, 3}


def test_weights_of_any_size(ctx):
    weights = np.array([1e308, 1e308, 5e-324, 0, 5e-324, 1e-320])
    with sm.Graph.from_edges(range(6), [0, 0, 0, 1, 1, 1], weights=weights) as graph:
        drawn = graph.sample([0, 1], [2], 0, weighted=True)
        assert drawn.edge_ids.tolist() == [0, 1, 4, 5]
        drawn = graph.sample([0, 1], [50], 0, weighted=True, replace=True)
        assert {0, 1, 5} <= set(drawn.edge_ids.tolist()) <= {0, 1, 4, 5}


def test_an_item_that_is_later_than_the_seed_is_never_drawn(ctx):
    bought = sm.Graph.from_edges([0, 1, 2], [0] * 3, (3, 1))
    with bought, bought.with_times([1, 5, 9], of="sources") as graph:
        drawn = graph.sample([0] * 2, [3], seed_times=[5, 0])
    assert (drawn.nodes.tolist(), drawn.col.tolist()) == ([0, 1], [0, 0])


def test_nanoseconds_are_told_apart(ctx):
    now = 1_800_000_000 * 10**9
    with sm.Graph.from_edges([1, 2], [0, 0], times=[now, now + 1]) as graph:
        assert graph.sample([0], [-1], seed_times=[now]).nodes.tolist() == [0, 1]


@pytest.mark.parametrize("location", ["cuda", "disk"])
def test_no_seeds_lone_nodes_and_no_edges(ctx, location):
    for src, nodes, seeds in ([1], 3, []), ([1], 3, [2, 0]), ([], 3, [1]), ([], 0, []):
        with sm.Graph.from_edges(src, src, nodes, location=location) as graph:
            found = graph.sample(seeds, [2, -1], disjoint=not nodes)
            assert found.nodes.tolist() == seeds and found.edge_index.shape == (2, 0)
            assert found.num_sampled_nodes == [len(seeds), 0, 0]
            assert found.num_sampled_edges == [0, 0]
            assert graph.sample_blocks(seeds, [2])[0].offsets.tolist() == [0] * (len(seeds) + 1)


def test_a_blocks_offsets_part_its_edges_by_target(ctx, graph):
    block = graph.sample_blocks(on(ctx, SEEDS), [-1])[0]
    degrees = np.bincount(EDGES.dst, minlength=300)[SEEDS]
    assert np.diff(host(block.offsets)).tolist() == degrees.tolist()
    assert host(block.nodes[block.row]).tolist() == EDGES.src[host(block.edge_ids)].tolist()


@pytest.mark.parametrize("location", ["cuda", "disk"])
@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64"])
def test_results_are_of_the_seeds_kind(ctx, dtype, location):
    torch = pytest.importorskip("torch")
    seeds = np.repeat(SEEDS, 2).astype(dtype)
    kinds = seeds, on(ctx, seeds), torch.tensor(seeds), torch.tensor(seeds, device=ctx.device)
    with graph_of(ctx, EDGES, location=location) as graph:
        wanted = plain(graph.sample(SEEDS.tolist(), [3, 2], 0, seed_times=TIMES.tolist()))
        for ids, times in zip(
            kinds, (torch.tensor(TIMES), TIMES, TIMES, on(ctx, TIMES)), strict=True
        ):
            found = graph.sample(ids[::2], np.array([3, 2]), 0, seed_times=times)
            assert plain(found) == wanted
            for array in found.nodes, found.edge_index, found.edge_ids, found.batch:
                assert (type(array), array.device) == (type(ids), ids.device)
                assert str(array.dtype).endswith("int64") and host(array).flags.c_contiguous


@pytest.mark.gpu
@pytest.mark.parametrize("location", ["cuda", "disk"])
def test_results_are_ordered_on_the_callers_stream(location):
    torch = pytest.importorskip("torch")
    with sm.init(device="cuda") as ctx, graph_of(ctx, EDGES, location=location) as graph:
        wanted, streams = plain(graph.sample(SEEDS, [5, 5], 0)), [torch.cuda.Stream() for _ in "ab"]
        given = torch.tensor(SEEDS, device="cuda")
        torch.cuda.synchronize()
        for stream in streams * 3:
            with torch.cuda.stream(stream):
                seeds = torch.zeros_like(given)
                torch.cuda._sleep(20_000_000)
                assert plain(graph.sample(seeds.copy_(given), [5, 5], 0)) == wanted


def test_threads_sample_at_once(ctx, graph):
    def draw(seed):
        return [plain(graph.sample(on(ctx, SEEDS[k:]), [4, 4], seed)) for k in range(15)]

    found = {}
    threads = [threading.Thread(target=lambda s=s: found.update({s: draw(s)})) for s in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {seed: draw(seed) for seed in range(3)}


@pytest.mark.exhaustive
def test_memory_stays_flat_over_ten_thousand_rounds(ctx, graph):
    def used():
        gc.collect()
        ctx.runtime.memory.collect()
        stats = ctx.stats()
        return stats.peak_device_bytes, stats.peak_host_bytes, len(gc.get_objects())

    with sm.DistTensor((300, 16), np.float32) as x:
        seeds = on(ctx, np.arange(300))
        for turn in range(10_000):
            x.gather(graph.sample(seeds[turn % 290 :][:10], [3, 3], turn).nodes)
            if turn == 500:
                *peaks, objects = used()
        *later, more = used()
    assert later == peaks and more < objects + 100


def test_a_node_with_ten_million_edges_needs_no_room(device):
    count = 10_000_000
    with sm.init(device=device, device_memory="96MiB", host_memory="96MiB") as ctx:
        offsets, weights = sm.DistTensor(3, np.int64), sm.DistTensor(count, "f4", location="cuda")
        neighbours = sm.DistTensor(count, np.int32, location="cuda")
        offsets.scatter([1, 2], [count, count])
        neighbours.scatter([count - 1], [1])
        weights.scatter([5, count // 2, count - 1], [1.0, 2.0, 3.0])
        with sm.Graph.from_csr(offsets, neighbours, weights=weights) as graph:
            found = graph.sample(on(ctx, np.zeros(2000, int)), [20], 0)
            assert len(set(found.edge_ids.tolist())) == 20 and found.edge_ids.max() > count // 2
            for fanout, again in (2, False), (-1, False), (30, True):
                drawn = graph.sample([0], [fanout], 0, weighted=True, replace=again).edge_ids
                assert len(drawn) == (3 if fanout < 0 else fanout)
                assert set(drawn.tolist()) <= {5, count // 2, count - 1}
            with pytest.raises(sm.OutOfMemory):
                graph.sample([0], [-1])
            with pytest.raises(ValueError, match="3,000,000,000 edges"):
                graph.sample([0] * 300, [-1])
            assert graph.sample([1], [-1]).nodes.tolist() == [1]


def test_room_that_a_large_sample_took_is_given_up_at_need(ctx, graph):
    assert graph.sample([HUB] * 4000, [1000], replace=True).num_sampled_edges == [4_000_000]
    with ctx.memory.reserve("990MiB"):
        assert graph.sample([HUB], [1000], replace=True).num_sampled_edges == [1000]
