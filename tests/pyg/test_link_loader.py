import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit

from spanmem.pyg import LinkNeighborLoader
from tests.pyg.graphs import BOUGHT, BUYS, KNOWS, checked, plain, shop, sides, stores

KINDS = pytest.mark.parametrize("kind", [None, BUYS, KNOWS], ids=["plain", "buys", "knows"])


def links_of(batch, kind):
    sources, edges, targets = sides(batch, kind)
    index = edges.edge_label_index
    return torch.stack([sources.n_id[index[0]], targets.n_id[index[1]]]).cpu()


def tiny_shop():
    data = HeteroData()
    data["user"].num_nodes, data["item"].num_nodes = 3, 5
    data[BUYS].edge_index = torch.tensor([[0, 1, 2], [0, 1, 1]])
    return data


@KINDS
def test_by_default_every_edge_is_a_link_once_with_all_neighbours_of_both_ends(ctx, kind):
    data = shop() if kind else plain()
    every, seen = sides(data, kind)[1].edge_index, []
    for batch in LinkNeighborLoader(stores(ctx, data), [-1], kind, batch_size=25, shuffle=True):
        edges = sides(checked(batch, data), kind)[1]
        links = links_of(batch, kind)
        assert torch.equal(links, every[:, edges.input_id]) and "edge_label" not in edges
        targets = links[1] if kind == BUYS else links
        wanted = torch.isin(every[1], targets).nonzero().view(-1)
        assert torch.equal(edges.e_id.sort().values, wanted)
        seen += edges.input_id.tolist()
    assert sorted(seen) == list(range(every.shape[1])) != seen


@KINDS
@pytest.mark.parametrize("disjoint", [False, True])
def test_binary_negatives_follow_the_links_and_have_label_0(ctx, kind, disjoint):
    data, links = shop() if kind else plain(), torch.tensor([[1, 1, 2], [3, 4, 3]])
    options = {"neg_sampling_ratio": 1.5, "batch_size": 3, "disjoint": disjoint}
    (batch,) = LinkNeighborLoader(data, [2, 2], (kind, links), torch.tensor([0, 1, 2]), **options)
    sources, edges, targets = sides(checked(batch, data), kind)
    assert torch.equal(links_of(batch, kind)[:, :3], links)
    assert edges.edge_label.tolist() == [1, 2, 3] + [0] * 5
    for nodes, places in zip((sources, targets), edges.edge_label_index, strict=True):
        if disjoint:
            assert nodes.batch[places].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
            assert len(places.unique()) == 8
        else:
            assert len(nodes.n_id.unique()) == len(nodes.n_id)


@KINDS
@pytest.mark.parametrize(("amount", "disjoint"), [(1, False), (4, False), (4, True)])
def test_triplets_have_pygs_three_indices(ctx, kind, amount, disjoint):
    data, links = shop() if kind else plain(), torch.tensor([[1, 1, 2], [3, 4, 3]])
    weights = (torch.arange(sides(data, kind)[2].num_nodes) == 7).float()
    negatives = NegativeSampling("triplet", amount, dst_weight=weights)
    options = {"neg_sampling": negatives, "batch_size": 3, "disjoint": disjoint}
    (batch,) = LinkNeighborLoader(data, [2], (kind, links), **options)
    sources, edges, targets = sides(checked(batch, data), kind)
    assert sources.n_id[sources.src_index].tolist() == [1, 1, 2]
    assert targets.n_id[targets.dst_pos_index].tolist() == [3, 4, 3]
    assert targets.n_id[targets.dst_neg_index].tolist() == [7 if amount == 1 else [7] * 4] * 3
    assert "edge_label_index" not in edges
    if disjoint:
        assert targets.batch[targets.dst_neg_index].tolist() == [[0] * 4, [1] * 4, [2] * 4]


def test_negatives_between_3_users_and_5_items_are_of_those(ctx):
    negatives = {"mode": "binary", "amount": 50}
    (batch,) = LinkNeighborLoader(
        tiny_shop(), [1], BUYS, neg_sampling=negatives, batch_size=3, seed=0
    )
    users, items = links_of(batch, BUYS)[:, 3:].tolist()
    assert (set(users), set(items)) == ({0, 1, 2}, {0, 1, 2, 3, 4})


def test_an_item_later_than_a_link_is_neither_its_negative_nor_its_neighbour(ctx):
    data = tiny_shop()
    data["item"].num_nodes, data["item"].time = 3, torch.tensor([1, 5, 9])
    data[BOUGHT].edge_index = torch.cartesian_prod(torch.arange(3), torch.arange(3)).T
    links, times = (BUYS, torch.tensor([[0, 1], [0, 0]])), torch.tensor([5, 1])
    options = {"time_attr": "time", "neg_sampling_ratio": 20, "batch_size": 2, "seed": 0}
    (batch,) = LinkNeighborLoader(data, [-1], links, None, times, **options)
    items = batch["item"]
    assert [set(items.n_id[items.batch == link].tolist()) for link in (0, 1)] == [{0, 1}, {0}]
    assert set(links_of(batch, BUYS)[1, ::2].tolist()) == {0, 1}
    assert batch[BUYS].edge_label_time.tolist() == [5, 1] * 21


def test_a_split_of_pygs_has_its_labels_replaced_by_the_batchs(ctx):
    data, _, _ = RandomLinkSplit(add_negative_train_samples=False)(plain())
    links, labels = data.edge_label_index, data.edge_label
    for batch in LinkNeighborLoader(data, [2], links, labels, neg_sampling="binary", batch_size=64):
        count = len(batch.input_id)
        assert batch.edge_label.tolist() == [1] * count + [0] * count
        assert torch.equal(links_of(batch, None)[:, :count], links[:, batch.input_id.cpu()])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"edge_label_index": None}, ValueError, "must be a type"),
        ({"edge_label_index": KNOWS}, KeyError, "but the types are"),
        ({"edge_label_index": (BUYS, [[3], [0]])}, IndexError, "node 3, but there are 3"),
        ({"edge_label_index": (BUYS, [[0], [0, 1]])}, ValueError, "there are 1 links"),
        ({"edge_label_index": (BUYS, torch.zeros(3, 1))}, ValueError, r"shape \(2, edges\)"),
        ({"edge_label": [1]}, ValueError, "edge_label has shape"),
        ({"edge_label": [1] * 3, "neg_sampling": "triplet"}, ValueError, "triplets have no"),
        ({"edge_label_time": [1] * 3}, ValueError, "needs time_attr"),
        ({"neg_sampling": ("binary", 1, [1, 1])}, ValueError, "src_weight has shape"),
        ({"neg_sampling": ("binary", 1, [1, -1, 1])}, ValueError, "src_weight must be finite"),
    ],
)
def test_bad_arguments_are_refused_at_once(ctx, options, error, words):
    with pytest.raises(error, match=words):
        LinkNeighborLoader(tiny_shop(), [2], **{"edge_label_index": BUYS} | options)
