import datetime
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from tests.graph.edge_lists import Edges, check_graph, everything, leaving_nothing, own
from tests.store.arrays import LAYOUTS, LOCATIONS, on
from tests.store.file_checks import check, refused, sample, tensor_of

BUYS, KNOWS, LIKES = ("user", "buys", "item"), ("user", "knows", "user"), ("user", "likes", "item")
EDGES = Edges.random(3000, 200)


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def ranks(request, sessions, device):
    return sessions(device, request.param)


@pytest.mark.slow
def test_edges_lie_by_target_in_every_layout_and_location(ranks):
    def job(ctx):
        for layout, location in zip(["auto", *LAYOUTS], ["auto", *LOCATIONS, "disk"], strict=True):
            share = {name: on(ctx, values) for name, values in EDGES.share(ctx).items()}
            with sm.Graph.from_edges(**share, layout=layout, location=location) as g:
                check(g.neighbours, EDGES.src[np.argsort(EDGES.dst, kind="stable")].astype("i4"))
                check_graph(g, EDGES, 200)
                assert g.num_nodes == 200 and g.node_map is None and layout in ("auto", g.layout)
                assert (g.location == "disk") == (location == "disk")
                assert abs(len(g.neighbours.local_range) - 3000 / ctx.size) < 40

    ranks.run(job)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.data())
def test_any_edges_in_any_shares_give_numpys_order(sessions, device, data):
    sources, targets = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9))
    pairs = st.tuples(st.integers(0, sources - 1), st.integers(0, targets - 1))
    shares = data.draw(st.lists(st.lists(pairs, max_size=12), min_size=1, max_size=3))
    edges = Edges(*np.array([pair for share in shares for pair in share], int).reshape(-1, 2).T)

    def job(ctx):
        src, dst = ([pair[end] for pair in shares[ctx.rank]] for end in (0, 1))
        with sm.Graph.from_edges(src, dst, (sources, targets)) as g:
            assert g.num_nodes == (sources, targets)
            check_graph(g, edges, sources, targets)

    sessions(device, len(shares)).run(job)


def test_graphs_with_no_edges_or_no_nodes(ranks):
    def job(ctx):
        nothing = Edges(*(np.empty(0, dtype) for dtype in ("i8", "i8", "f4", "i8")))
        for nodes in None, 0, 7:
            with sm.Graph.from_edges(**nothing.columns, num_nodes=nodes) as g:
                check_graph(g, nothing, nodes or 0)
                with g.with_weights(nothing.weights) as other:
                    check_graph(other, nothing, nodes or 0)

    ranks.run(job)


def test_the_ranks_part_beside_a_large_target_where_that_is_most_even(pair):
    def job(ctx, dst):
        edges = Edges(np.zeros_like(dst), dst)
        with sm.Graph.from_edges(**edges.share(ctx)) as g:
            check_graph(g, edges, 401)
            return len(g.neighbours.local_range)

    assert pair.run(job, np.minimum(np.arange(1000), 400)) == [400, 600]
    assert pair.run(job, np.maximum(np.arange(-599, 401), 0)) == [600, 400]


def test_ids_weights_and_times_of_any_type(pair):
    def job(ctx):
        def kept(**given):
            src, dst = ([], []) if ctx.rank else ([0, 1], [1, 0])
            given = {name: [] if ctx.rank else values for name, values in given.items()}
            with sm.Graph.from_edges(src, dst, **given) as g:
                found = everything(getattr(g.adjacency, *given))
                return found.dtype, found.tolist()[::-1]

        assert kept(weights=np.array([0.1, 0.0])) == ("f8", [0.1, 0.0])
        for dtype in "f2", ">f4", "i8", "u1", "?":
            assert kept(weights=np.array([1, 0], dtype)) == ("f4", [1, 0])
        assert kept(times=[2**62 + 1, -3]) == ("i8", [2**62 + 1, -3])
        assert kept(times=np.array([0.5, -np.inf], "f4")) == ("f8", [0.5, -np.inf])
        assert kept(times=np.array([5, 3], "M8[ms]")) == ("i8", [5, 3])
        days = [datetime.date(1970, 1, 3), datetime.date(1969, 12, 31)]
        assert kept(times=days) == ("i8", [2, -1])
        wide = Edges(np.array([3, 2**40, 2**31], "u8"), np.array([1, 0, 1], "i1"))
        with sm.Graph.from_edges(**wide.share(ctx), num_nodes=(2**41, 2)) as g:
            check_graph(g, wide, 2**41, 2)

    pair.run(job)


def test_torchs_tensors_are_copied_on_their_own_stream(ctx):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream() if ctx.device == "cuda" else None):
        index = torch.tensor(np.stack([EDGES.src, EDGES.dst], 1), device=ctx.device).T
        weights = torch.ones(3000, dtype=torch.bfloat16, device=ctx.device, requires_grad=True)
        g = sm.Graph.from_edges(*index, weights=weights, edge_attrs={"ends": index.T})
        index.zero_()
    with g:
        check_graph(g, Edges(EDGES.src, EDGES.dst, np.ones(3000, "f4")), 200)
        check(g.edge_attrs["ends"], np.stack([EDGES.src, EDGES.dst], 1))


def test_other_weights_and_times_share_the_topology(ranks):
    def job(ctx):
        bare, ages = Edges(EDGES.src, EDGES.dst), np.arange(200.0)[::-1]
        for location in LOCATIONS:
            options = {"layout": "distributed", "location": location}
            with sm.Graph.from_edges(**bare.share(ctx), **options) as g:
                with tensor_of(EDGES.weights) as weights, g.with_weights(weights) as weighted:
                    with weighted.with_times(on(ctx, EDGES.times)) as both:
                        check_graph(both, EDGES, 200)
                        assert both.neighbours is g.neighbours and both.edge_attrs is g.edge_attrs
                        assert both.adjacency.times.location == g.location
                    check_graph(weighted, Edges(bare.src, bare.dst, EDGES.weights), 200)
                with g.with_times(ages, of="sources") as timed:
                    check_graph(timed, Edges(bare.src, bare.dst, None, ages[bare.src]), 200)
                check_graph(g, bare, 200)

    ranks.run(job)


def test_a_callers_csr_is_borrowed(pair):
    def job(ctx):
        with tensor_of(np.array([0, 2, 2, 3])) as offsets, tensor_of(np.array([9, 4, 0, 1])) as all:
            with sm.Graph.from_csr(offsets, all[1:], num_sources=5) as g:
                assert (g.num_nodes, g.num_edges, g.adjacency.aligned) == ((5, 3), 3, False)
                with g.with_weights([1, 2, 3]) as a, a.with_times(np.arange(5), "sources") as b:
                    check(b.adjacency.weights, np.array([1, 2, 3], "f4"))
                    check(b.adjacency.times, np.array([4, 0, 1]))
            check(all, np.array([9, 4, 0, 1]))
            make = sm.Graph.from_csr
            refused(TypeError, "offsets must be a DistTensor, not a list", make, [0], all)
            refused(ValueError, "offsets is empty", make, offsets[:0], all)
            refused(TypeError, "float32 or float64, not int64", make, offsets, all, weights=all)
            with sm.DistTensor(3, "f4") as short, sm.DistTensor((3, 1), "i4") as wide:
                refused(ValueError, "length of 3, but .* 4", make, offsets, all, weights=short)
                refused(ValueError, "one dimension", make, offsets, wide)
        refused(ValueError, "closed", make, offsets, all)

    pair.run(job)


def test_attributes_go_by_node_and_by_edge_id(ranks):
    def job(ctx):
        rows, features = sample((3000, 2, 3), "float16"), sample((200, 4))
        attrs = {"rows": on(ctx, own(ctx, rows)), "label": own(ctx, EDGES.times).tolist()}
        with tensor_of(features) as x:
            with sm.Graph.from_edges(**EDGES.share(ctx), edge_attrs=attrs) as g:
                check(made := g.edge_attrs["rows"], rows)
                check(g.edge_attrs["label"], EDGES.times)
                g.node_attrs["x"] = x
                assert dict(g.node_attrs) == {"x": x} and "y" not in g.node_attrs
                refused(ValueError, "200 rows, but there are 3,000 edges", g.edge_attrs.update, x=x)
                refused(TypeError, "must be a DistTensor", g.node_attrs.update, x=features)
                refused(KeyError, "no attribute 'x'; they have rows, label", g.edge_attrs.pop, "x")
                refused(TypeError, "cannot leave", pickle.dumps, g)
            check(x, features)
        refused(ValueError, "closed", made.gather, [0])
        refused(ValueError, "Graph is closed", g.with_weights, EDGES.weights)

    ranks.run(job)


GOOD = {"src": [0, 1], "dst": [1, 2], "weights": [1.0, 2.0], "times": [1, 2]}
FAULTS = [
    (IndexError, "src has node -1", {"src": [0, -1]}),
    (IndexError, "dst has node 9,223,372,036,854,775,808", {"dst": np.array([0, 2**63], "u8")}),
    (TypeError, "src must be integers .* not float64", {"src": [0.0, 1.0]}),
    (TypeError, "dst must be integers with no nulls", {"dst": [1, None]}),
    (TypeError, "dst must be integers .* renumber", {"dst": ["a", "b"]}),
    (TypeError, "masked array", {"src": np.ma.array([0, 1], mask=[0, 1])}),
    (ValueError, r"one dimension, not have shape \(1, 2\)", {"src": [[0, 1]]}),
    (ValueError, "dst has a length of 1, but src of 2", {"dst": [1]}),
    (ValueError, "weights has a length of 3", {"weights": [1, 2, 3]}),
    (ValueError, "weights has -0.5, but", {"weights": [1, -0.5]}),
    (ValueError, "weights has nan, but", {"weights": [np.nan, 1]}),
    (ValueError, "weights has inf, but", {"weights": [np.inf, 1]}),
    (TypeError, "weights must be real numbers", {"weights": [1j, 1]}),
    (ValueError, "times has a NaN", {"times": [1, np.nan]}),
    (ValueError, "beyond int64", {"times": np.array([1, 2**63], "u8")}),
    (ValueError, r"as datetime64\[s\] and numbers", {"times": np.array([1, 2], "M8[s]")}),
    (ValueError, "all ranks must give the same", {"weights": None}),
    (ValueError, r"rank 1 has .* num_nodes=\[5\]", {"num_nodes": 5}),
    (TypeError, "num_nodes must be a whole number", {"num_nodes": 2.5}),
    (ValueError, "'flat' is not a layout", {"layout": "flat"}),
    (ValueError, "'tape' is not a location", {"location": "tape"}),
    (ValueError, "attribute 'a' has a length of 1", {"edge_attrs": {"a": [1]}}),
    (TypeError, "a store cannot hold", {"edge_attrs": {"a": ["x", "y"]}}),
]


@pytest.mark.slow
def test_one_ranks_bad_edges_are_refused_on_all_and_leave_nothing(pair):
    def job(ctx):
        make = partial(sm.Graph.from_edges, replicated=False)
        with leaving_nothing(ctx):
            for kind, words, fault in FAULTS:
                refused(kind, words, make, **GOOD | (fault if ctx.rank else {}))
            refused(IndexError, "dst has node 2, but there are only 2", make, **GOOD, num_nodes=2)
            refused(IndexError, "src has node 1, .* only 1", make, **GOOD, num_nodes=(1, 9))
            refused(ValueError, "has a NaT", make, [0], [0], times=np.array(["NaT"], "M8[s]"))
            rows = {"a": np.zeros((2, 1 + ctx.rank))}
            refused(ValueError, "'a' has rows of", make, **GOOD, edge_attrs=rows)
            refused(sm.OutOfMemory, "100,000,001 nodes", make, [0], [10**8], location="cpu")
            with make(**GOOD) as g:
                mine = [1, 1, 1, -ctx.rank]
                refused(ValueError, "weights has -1.0", g.with_weights, mine)
                refused(ValueError, "length of 2, but the graph has 4 edges", g.with_times, [1, 2])
                refused(ValueError, "the graph has 3 sources", g.with_times, mine, "sources")
                refused(ValueError, "of must be", g.with_times, mine, "targets")

    pair.run(job)


def test_each_node_type_is_counted_over_all_its_edge_types(ranks):
    buys, knows = Edges.random(500, 10, 30), Edges.random(400, 20, seed=1)
    buys.times = knows.weights = None

    def job(ctx):
        a, b = buys.share(ctx), knows.share(ctx)
        pairs = {BUYS: (a["src"], a["dst"]), KNOWS: np.stack([b["src"], b["dst"]]), LIKES: ([], [])}
        extras = {BUYS: a["weights"]}, {KNOWS: b["times"]}
        attrs = {BUYS: {"price": a["weights"]}}
        with sm.HeteroGraph.from_edges(pairs, {"shop": 4}, *extras, edge_attrs=attrs) as h:
            assert h.num_nodes == {"user": 20, "item": 30, "shop": 4}
            assert (h.node_types, h.edge_types) == (["user", "item", "shop"], [BUYS, KNOWS, LIKES])
            assert h.num_edges == {BUYS: 500, KNOWS: 400, LIKES: 0} and h.node_map is None
            assert (h[BUYS].num_nodes, h[KNOWS].num_nodes) == ((20, 30), 20)
            check_graph(h[BUYS], buys, 20, 30)
            check_graph(h[KNOWS], knows, 20)
            check(h[BUYS].edge_attrs["price"], buys.weights)
            sm.HeteroGraph({BUYS: h[BUYS]}).close()
            check_graph(h[BUYS], buys, 20, 30)
        refused(ValueError, "closed", h[BUYS].offsets.gather, [0])

    ranks.run(job)


def test_bad_types_of_nodes_and_edges_are_refused(pair):
    def job(ctx):
        make = partial(sm.HeteroGraph.from_edges, replicated=False)
        edges = {BUYS: ([0], [4]), KNOWS: ([1], [0])}
        with leaving_nothing(ctx):
            refused(KeyError, "no edge type .*likes", make, edges, weights={LIKES: [1]})
            refused(TypeError, "times must be a dict", make, edges, times=[1])
            refused(TypeError, "an edge type is like", make, {"buys": ([0], [0])})
            refused(ValueError, "edges is empty", make, {})
            refused(TypeError, "as a pair", make, edges | {LIKES: [0, 1, 2]})
            refused(ValueError, "weights of .*knows.* has -1", make, edges, weights={KNOWS: [-1]})
            refused(IndexError, "dst of .*buys.* has node 4", make, edges, {"item": 4})
            refused(ValueError, "give the same", make, {[BUYS, LIKES][ctx.rank]: ([], [])})
            with make(edges) as h:
                refused(KeyError, "no edge type 'buys' in the graph; it has", h.__getitem__, "buys")
                refused(ValueError, "5 nodes of type 'user'", sm.HeteroGraph, {KNOWS: h[BUYS]})
                refused(ValueError, "3 elsewhere", sm.HeteroGraph, {BUYS: h[BUYS]}, {"user": 3})
                refused(TypeError, "needs a Graph", sm.HeteroGraph, edges)
                refused(TypeError, "cannot leave", pickle.dumps, h)

    pair.run(job)
