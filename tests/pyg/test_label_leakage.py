"""What keeps the answer out of a batch: strict and windowed times, and excluded links."""

import pytest
import torch

from spanmem.pyg import LinkNeighborLoader, NeighborLoader
from tests.pyg.graphs import BOUGHT, BUYS, KNOWS, checked, plain, shop, sides, stores


def timed():
    data = plain()
    data.edge_time = torch.arange(150) % 10
    return data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"temporal_comparison": "monotonically_decreasing"}, range(7)),
        ({"temporal_comparison": "strictly_decreasing"}, range(6)),
        ({"strict_time": True}, range(6)),
        ({"time_window": 2}, range(4, 7)),
        ({"time_window": 2, "strict_time": True}, range(4, 6)),
    ],
)
def test_the_edges_are_those_whose_times_the_comparison_allows(ctx, options, wanted):
    data, options = timed(), options | {"time_attr": "edge_time", "batch_size": 32}
    allowed = torch.isin(data.edge_time, torch.tensor(wanted)).nonzero().view(-1)
    (nodes,) = NeighborLoader(data, [-1], None, [6] * 32, **options)
    (links,) = LinkNeighborLoader(
        data, [-1], torch.arange(32).view(2, 16), None, [6] * 16, **options
    )
    for batch in nodes, links:
        assert torch.equal(checked(batch, data).e_id.sort().values, allowed)


def test_times_in_a_list_are_not_rounded(ctx):
    data, moment = plain(), 1_700_000_100.0
    data.edge_time = moment + torch.arange(150, dtype=torch.float64) % 2
    listed = data.clone()
    listed.edge_time = data.edge_time.tolist()
    options = {"time_attr": "edge_time", "batch_size": 32}
    for given in data, listed:
        for time, wanted in (moment - 20, []), (moment, list(range(0, 150, 2))):
            (nodes,) = NeighborLoader(given, [-1], None, [time] * 32, **options)
            ends = torch.arange(32).view(2, 16)
            (links,) = LinkNeighborLoader(given, [-1], ends, None, [time] * 16, **options)
            assert sorted(nodes.e_id.tolist()) == sorted(links.e_id.tolist()) == wanted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temporal_comparison": "strictly_increasing"}, "only looks back"),
        ({"temporal_comparison": "strictly_decreasing"}, "give strict_time=True in its place"),
        ({"temporal_comparison": "monotonically_decreasing", "strict_time": True}, "contradicts"),
        ({"time_window": -1}, "from 0 up"),
        ({"time_window": 1, "time_attr": None}, "need time_attr"),
    ],
)
def test_comparisons_with_another_meaning_are_refused_at_once(ctx, options, words):
    with pytest.raises(ValueError, match=words):
        NeighborLoader(timed(), [2, 2], None, [6] * 32, **{"time_attr": "edge_time"} | options)


def edges_of(batch, kind):
    sources, edges, targets = sides(batch, kind)
    ends = sources.n_id[edges.edge_index[0]], targets.n_id[edges.edge_index[1]]
    return sorted(map(tuple, torch.stack(ends, dim=1).tolist()))


def without(data, kind, links):
    data = data.clone()
    store = sides(data, kind)[1]
    store.edge_index = store.edge_index[:, [e not in links for e in store.edge_index.T.tolist()]]
    del store.edge_attr
    return data


def check_exclusion(ctx, subgraph_type, layout="auto"):
    """With all neighbours, a batch is that of a graph from which its links were deleted."""
    both_ways, alone = plain(), ctx.split(ctx.rank)
    both_ways.edge_index[:, 75:] = both_ways.edge_index[:, :75].flip(0)
    cases = (both_ways, None, None), (shop(), BUYS, BOUGHT), (shop(), KNOWS, KNOWS)
    for data, kind, reverse in cases:
        own = sides(data, kind)[1].edge_index[:, : 5 if ctx.rank == 0 else 0]
        options = {
            "subgraph_type": subgraph_type,
            "batch_size": 3,
            "replicated": False,
            "allow_empty_batches": True,
        }
        for exclude in "links", "links_and_reverses":
            excluding = {"exclude": exclude}
            if exclude == "links_and_reverses" and kind == BUYS:
                excluding["reverse_edge_type"] = "rev_buys"
            given = stores(ctx, data, layout)
            loader = LinkNeighborLoader(given, [-1, -1], (kind, own), **excluding, **options)
            for batch in loader:
                if subgraph_type != "bidirectional":
                    checked(batch, data)
                links = own[:, sides(batch, kind)[1].input_id.cpu()]
                rest = without(data, kind, links.T.tolist())
                if exclude == "links_and_reverses":
                    rest = without(rest, reverse, links.flip(0).T.tolist())
                plainly = LinkNeighborLoader(rest, [-1, -1], (kind, links), ctx=alone, **options)
                wanted = plainly(torch.arange(links.shape[1]))
                for each in data.edge_types if kind else [None]:
                    banned = links.T.tolist() if each == kind else []
                    kept = [edge for edge in edges_of(wanted, each) if list(edge) not in banned]
                    assert edges_of(batch, each) == kept
                assert edges_of(batch, kind) or ctx.rank


@pytest.mark.parametrize("subgraph_type", ["directional", "induced", "bidirectional"])
def test_a_batch_lacks_its_links_and_nothing_else(ctx, subgraph_type):
    check_exclusion(ctx, subgraph_type)


@pytest.mark.slow
def test_so_it_does_in_a_distributed_graph_where_one_rank_has_no_links(pair):
    pair.run(check_exclusion, "induced", "distributed")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"exclude": True}, ValueError, "exclude must be one of"),
        ({"exclude": "links_and_reverses"}, ValueError, "needs a reverse_edge_type"),
        ({"exclude": "links_and_reverses", "reverse_edge_type": KNOWS}, KeyError, "rev_buys"),
        ({"reverse_edge_type": BOUGHT}, ValueError, "needs exclude="),
    ],
)
def test_an_unclear_exclusion_is_refused_at_once(ctx, options, error, words):
    with pytest.raises(error, match=words):
        LinkNeighborLoader(shop(), [2], BUYS, **options)
