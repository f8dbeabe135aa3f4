import numpy as np
import pytest

import spanmem as sm

BUYS, BOUGHT = ("user", "buys", "item"), ("item", "bought", "user")


def host(array):
    return np.array(array.tolist(), np.int64)


def ring(ctx, **options):
    """Node v's one neighbour is v + 1, by an edge whose id and time are v."""
    own = np.array_split(np.arange(10), ctx.size)[ctx.rank]
    return sm.Graph.from_edges((own + 1) % 10, own, 10, times=own, **options)


@pytest.fixture
def shop(ctx):
    """3 users and 5 items."""
    users, items = [0, 1, 2, 2], [0, 1, 1, 3]
    edges, times = {BUYS: (users, items), BOUGHT: (items, users)}, {BOUGHT: [1, 1, 1, 9]}
    with sm.HeteroGraph.from_edges(edges, {"user": 3, "item": 5}, times=times) as graph:
        yield graph


def negatives_of(graph, links=1, **options):
    zeros = np.zeros(links, np.int64)
    found = graph.sample_links(zeros, zeros, [0], seed=1, edge_type=BUYS, **options)
    sides = zip(("user", "item"), host(found.link_index)[:, links:], strict=True)
    return [host(found.sample.nodes[type])[places] for type, places in sides]


def chi_square(drawn, weights):
    wanted = len(drawn) * np.array(weights) / sum(weights)
    counts = np.bincount(drawn, minlength=len(weights))
    assert not counts[wanted == 0].any()
    return ((counts - wanted)[wanted > 0] ** 2 / wanted[wanted > 0]).sum()


@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize("disjoint", [False, True])
def test_both_ends_of_every_link_are_seeds(ctx, mode, disjoint):
    xp = pytest.importorskip("cupy") if ctx.device == "cuda" else np
    with ring(ctx) as graph:
        src, options = xp.array([4, 4, 1], "int32"), {"mode": mode, "disjoint": disjoint}
        found = graph.sample_links(src, [7, 1, 7], [1], negatives=2, **options)
    assert type(found.link_index) is type(found.sample.nodes) is type(src)
    nodes, seeds = host(found.sample.nodes), found.sample.num_sampled_nodes[0]
    links = nodes[host(found.link_index)]
    assert (links.shape, found.num_positive) == ((2, 9), 3)
    assert links[:, :3].tolist() == [[4, 4, 1], [7, 1, 7]]
    assert mode == "binary" or links[0].tolist() == [4, 4, 1] * 3
    assert seeds == ({"binary": 18, "triplet": 12}[mode] if disjoint else len(np.unique(links)))
    assert set(host(found.link_index).flat) == set(range(seeds))
    assert sorted(host(found.sample.edge_ids)) == sorted(nodes[:seeds])


def test_negatives_between_3_users_and_5_items_are_uniform_over_those(shop):
    users, items = negatives_of(shop, negatives=3000)
    assert (users.max(), items.max()) == (2, 4)
    assert chi_square(users * 5 + items, [1] * 15) < 36.1  # p = 0.001


def test_negatives_follow_weights_among_the_nodes_that_are_early_enough(shop):
    weights, times = (None, [4, 0, 1, 2, 3]), ([9, 1, 5], [9, 1, 5, 2, 5])
    assert (
        chi_square(negatives_of(shop, negatives=3000, node_weights=weights)[1], weights[1]) < 16.3
    )
    options = {"node_weights": weights, "node_times": times, "link_times": [5.5, 4.5, 0.5]}
    users, items = (
        side.reshape(-1, 3).T for side in negatives_of(shop, 3, negatives=500, **options)
    )
    assert chi_square(users[0], [0, 1, 1]) < 10.8 and chi_square(items[0], [0, 0, 1, 2, 3]) < 13.8
    assert (set(users[1:].flat), set(items[1:].flat)) == ({1}, {3})


def test_an_item_later_than_the_link_is_never_drawn(shop):
    options = {"link_times": [5], "node_times": (None, [1, 5, 9, 9, 9]), "mode": "triplet"}
    assert set(negatives_of(shop, negatives=50, **options)[1]) == {0, 1}
    found = shop.sample_links([2, 2], [4, 4], [-1], link_times=[5, 9], edge_type=BUYS).sample
    pairs = zip(found.batch["item"].tolist(), found.nodes["item"].tolist(), strict=True)
    assert sorted(pairs) == [(0, 1), (1, 1), (1, 3), (2, 4), (3, 4)]


def test_no_links_give_an_empty_sample(shop):
    found = shop.sample_links([], [], [2], edge_type=BUYS, negatives=1)
    assert found.link_index.shape == (2, 0) and not len(found.sample.nodes["user"])


def test_a_seed_gives_the_same_links_on_any_device_and_ranks_and_errors_reach_all(pair):
    def links(graph):
        found = graph.sample_links([1, 2], [3, 4], [1, 1], seed=5, negatives=2.2)
        return found.sample.nodes.tolist(), found.link_index.tolist()

    def job(ctx):
        with ring(ctx, layout="distributed") as graph:
            with pytest.raises(IndexError, match="dst has node 10"):
                graph.sample_links([0], [10 * ctx.rank])
            return links(graph)

    with sm.init(device="cpu") as ctx, ring(ctx) as graph:
        wanted = links(graph)
    assert pair.run(job) == [wanted] * 2 and len(wanted[1][0]) == 7


def test_bad_arguments_are_refused(shop):
    for options, error, words in [
        ({"src": [3]}, IndexError, "src has node 3, but there are 3"),
        ({"dst": [-1]}, IndexError, "dst has node -1"),
        ({"dst": [0, 1]}, ValueError, "src has 1 nodes, but dst has 2"),
        ({"src": [0.5]}, TypeError, "must be integers"),
        ({"edge_type": None}, TypeError, "need an edge_type"),
        ({"edge_type": ("user", "in", "town")}, KeyError, "no edge type .*'town'"),
        ({"negatives": -1}, ValueError, "not -1"),
        ({"negatives": "many"}, TypeError, "not 'many'"),
        ({"negatives": 0.5, "mode": "triplet"}, ValueError, "a whole number"),
        ({"mode": "ternary"}, ValueError, "not 'ternary'"),
        ({"link_times": [float("nan")]}, ValueError, "NaN"),
        ({"node_times": ([1, 2, 3], None)}, ValueError, "needs link_times"),
        ({"node_weights": [1, 2, 3]}, TypeError, "is a pair"),
        ({"node_weights": ([1], None)}, ValueError, "has 1 values, but needs 3"),
        ({"node_weights": ([0, 0, 0], None)}, ValueError, "not all 0"),
    ]:
        with pytest.raises(error, match=words):
            shop.sample_links(**{"src": [0], "dst": [0], "edge_type": BUYS} | options)
    with pytest.raises(ValueError, match="put it in a HeteroGraph"):
        shop[BUYS].sample_links([0], [0])
