import numpy as np
import pytest
import torch
from torch_geometric.data import TensorAttr

import spanmem as sm
from spanmem.pyg import FeatureStore, GraphStore, NeighborLoader
from tests.pyg.graphs import BUYS, checked, plain, shop, stores


def test_features_are_put_read_and_removed_in_each_of_pygs_ways(ctx):
    rows = torch.arange(12.0).view(6, 2)
    with FeatureStore() as store:
        assert store.put_tensor(rows, group_name="user", attr_name="x", index=None)
        store["user", "y", torch.tensor([2, 0])] = np.array([5, 6])
        for index in None, 3, -1, slice(1, 5, 2), torch.tensor([4, 4]), [True, False] * 3:
            wanted = rows if index is None else rows[index]
            assert torch.equal(store["user", "x", index], wanted)
            assert store.get_tensor_size("user", "x", index) == wanted.shape
        ids = torch.tensor([2, 1], device=ctx.device)
        x, y = store.multi_get_tensor([TensorAttr("user", name, ids) for name in "xy"])
        assert (x.device, x.tolist(), y.tolist()) == (ids.device, [[4, 5], [2, 3]], [5, 0])
        assert type(store.get_tensor("user", "y", np.arange(1), convert_type=True)) is np.ndarray
        assert store.update_tensor(torch.tensor([9]), "user", "y", [1])
        assert store.view("user").y().tolist() == [6, 9, 5]
        assert store.get_all_tensor_attrs() == [TensorAttr("user", "x"), TensorAttr("user", "y")]
        del store["user", "x"]
        assert not store.remove_tensor("user", "x", None)
        assert store.get_tensor_size("user", "x") is None
        with pytest.raises(KeyError, match=r"it has \('user', 'y'\)"):
            store["user", "x", None]
    with pytest.raises(ValueError, match="closed"):
        store["user", "y", None]


def test_a_feature_store_frees_what_it_made_and_not_what_it_borrowed(ctx):
    with sm.DistTensor(3, "int8") as borrowed:
        with FeatureStore() as store:
            store[None, "x", None], store[None, "y", None] = borrowed, torch.ones(3)
            made = store.tensors[None, "y"]
        assert borrowed.gather([0]).tolist() == [0]
    with pytest.raises(ValueError, match="closed"):
        made.gather([0])


def test_bad_features_are_refused_and_leave_the_old_ones(ctx):
    with FeatureStore() as store, sm.torch.Embedding(3, 2) as embedding:
        store[None, "x", None] = torch.ones(3)
        for index, rows, error, words in [
            ([3], torch.ones(1), IndexError, "there are 3"),
            ([0, 1], torch.ones(1), ValueError, "names 2 rows, but 1"),
            ([0], torch.tensor([1]), TypeError, "cast them"),
            (None, ["a"], TypeError, "tensor of numbers"),
            (None, embedding, TypeError, r"embedding\(batch.n_id\)"),
        ]:
            with pytest.raises(error, match=words):
                store[None, "x", index] = rows
        assert store[None, "x", None].tolist() == [1, 1, 1]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_edges_come_back_and_are_converted_as_pygs_own_store_does(ctx, layout):
    def entries(pair, layout):
        first, second = (part[BUYS] for part in pair[:2])
        if layout == "csr":
            first = torch.repeat_interleave(first.diff())
        if layout == "csc":
            second = torch.repeat_interleave(second.diff())
        return sorted(zip(first.tolist(), second.tolist(), strict=True))

    theirs = shop()
    given = [part[BUYS] for part in getattr(theirs, layout)()[:2]]
    with GraphStore() as ours:
        assert ours.put_edge_index(given, BUYS, layout, size=(12, 20))
        assert all(map(torch.equal, ours[BUYS, layout], given))
        (attr,) = ours.get_all_edge_attrs()
        assert (attr.edge_type, attr.layout.value, attr.size) == (BUYS, layout, (12, 20))
        for other in "coo", "csr", "csc":
            found = getattr(ours, other)(store=True)
            assert entries(found, other) == entries(getattr(theirs, other)(), other)
        assert ours.remove_edge_index(BUYS, layout) and not ours.remove_edge_index(BUYS, layout)
        assert len(ours.get_all_edge_attrs()) == 2 and ours.coo()[0][BUYS].shape == (60,)
        with pytest.raises(KeyError):
            ours.get_edge_index(BUYS, layout)


def test_bad_edges_are_refused(ctx):
    with GraphStore() as store:
        for edges, attr, error, words in [
            (([0], [5]), (BUYS, "coo", False, (1, 5)), IndexError, "5"),
            (([0], [0, 1]), (BUYS, "coo"), ValueError, "2"),
            (([0, 2], [0]), (BUYS, "csr"), ValueError, "pointers of CSR must rise"),
            (([0], [0]), ("buys", "coo"), TypeError, "an edge type is None or like"),
        ]:
            with pytest.raises(error, match=words):
                store.put_edge_index(edges, *attr)
        with pytest.raises(ValueError, match="GraphStore is empty"):
            NeighborLoader((FeatureStore(), store), [1])


def test_a_loader_counts_nodes_by_their_features_unless_the_size_was_given(ctx):
    features, edges = FeatureStore(), GraphStore()
    features[None, "x", None] = torch.arange(4)
    edges[None, "coo"] = [0], [1]
    assert [b.x.tolist() for b in NeighborLoader((features, edges), [1])] == [[0], [1, 0], [2], [3]]
    edges[None, "coo", False, (3, 3)] = [0], [1]
    with pytest.raises(ValueError, match="'x' has 4 rows, but there are 3 nodes"):
        NeighborLoader((features, edges), [1])


def test_a_loader_sees_what_is_put_between_its_epochs(ctx):
    data = plain()
    features, edges = stores(ctx, data)
    loader = NeighborLoader((features, edges), [2], batch_size=32)
    features[None, "x", None] = data.x = torch.ones(32, 7)
    data.edge_index = data.edge_index.flip(0)
    edges[None, "coo"] = data.edge_index
    assert [checked(batch, data).x.shape for batch in loader] == [(32, 7)]


def test_ranks_put_their_parts_and_get_the_whole(pair):
    def job(ctx):
        data = shop()
        features, edges = stores(ctx, data, "distributed")
        with features, edges:
            assert torch.equal(torch.stack(edges[BUYS, "coo"]), data[BUYS].edge_index)
            features["item", "x", [ctx.rank * 19]] = data["item"].x[[0, 19]][[ctx.rank]] + 1
            data["item"].x[[0, 19]] += 1
            with pytest.raises(IndexError, match="there are 20"):
                features["item", "x", [ctx.rank * 20]]
            with pytest.raises(ValueError, match="all ranks must give the same"):
                features["item", "y", None] = torch.ones(10, ctx.rank + 1)
            assert torch.equal(features["item", "x", None], data["item"].x)

    pair.run(job)


def test_the_whole_edge_index_on_every_rank_is_refused_unless_it_is_said_to_be(pair):
    def job(ctx):
        edges = torch.tensor([1, 2]), torch.tensor([0, 0])
        with GraphStore() as store, pytest.raises(ValueError, match="replicated=True"):
            store[None, "coo"] = edges
        with GraphStore(replicated=True) as store:
            store[None, "coo"] = edges
            return [end.tolist() for end in store[None, "coo"]]

    assert pair.run(job) == [[[1, 2], [0, 0]]] * 2
