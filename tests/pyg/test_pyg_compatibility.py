"""The loaders in the place of PyG's: their classes, their calls, and the data that they take."""

import weakref

import pytest
import torch
import torch_geometric.loader as pyg
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torch_geometric.data import HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

import spanmem as sm
from spanmem.pyg import (
    FeatureStore,
    GraphStore,
    LinkNeighborLoader,
    NeighborLoader,
    infer_layerwise,
)
from tests.pyg.graphs import BOUGHT, BUYS, checked, plain, shop, sides, stores


def test_they_are_pygs_loaders_and_print_as_those_do(ctx):
    nodes, links = NeighborLoader(plain(), [3, 2]), LinkNeighborLoader(plain(), [3])
    assert all(isinstance(nodes, each) for each in (pyg.NeighborLoader, pyg.NodeLoader, DataLoader))
    assert all(isinstance(links, c) for c in (pyg.LinkNeighborLoader, pyg.LinkLoader, DataLoader))
    assert (str(nodes), repr(links)) == ("NeighborLoader()", "LinkNeighborLoader()")
    assert nodes.node_sampler.num_neighbors.get_values() == [3, 2]
    assert (len(links.link_sampler.num_neighbors), len(links.dataset)) == (1, 150)
    gone = weakref.ref(nodes)
    del nodes
    assert gone() is None


def test_input_data_is_a_copy_of_the_inputs_in_pygs_form(ctx):
    data = shop()
    loader = NeighborLoader(data, [2], ("item", torch.arange(20) > 17))
    loader.input_data.node.zero_()
    nodes = loader.input_data
    assert (nodes.input_type, nodes.time) == ("item", None)
    assert nodes.node.tolist() == nodes.input_id.tolist() == [18, 19]
    links = LinkNeighborLoader(data, [2], BUYS, torch.arange(60) * 2).input_data[[3, 1]]
    assert torch.equal(torch.stack([links.row, links.col]), data[BUYS].edge_index[:, [3, 1]])
    assert (links.input_type, links.label.tolist()) == (BUYS, [6, 2])


@pytest.mark.parametrize("base", [NeighborLoader, LinkNeighborLoader])
def test_a_subclass_keeps_its_attributes_but_cannot_replace_steps_that_never_run(ctx, base):
    class Own(base):
        def __init__(self):
            self.seed, self.ctx = "mine", "also mine"
            super().__init__(plain(), [2], batch_size=150)

        def shuffle(self):
            return "a method"

    loader = Own()
    assert (loader.seed, loader.ctx, loader.shuffle()) == ("mine", "also mine", "a method")
    assert len(list(loader)) == 1
    for name in "collate_fn", "filter_fn":
        with pytest.raises(TypeError, match=f"replaces {name}.*transform="):
            type("Replacing", (base,), {name: lambda self, given: given})(plain(), [2])
    loader.collate_fn = list
    with pytest.raises(TypeError, match="replaces collate_fn"):
        iter(loader)


def test_a_call_gives_the_batch_of_some_inputs_and_leaves_the_epochs_alone(ctx):
    data = plain()
    loader, twin = (NeighborLoader(data, [2], [5, 3, 30], shuffle=True, seed=1) for _ in range(2))
    for index in [2, 0], torch.tensor([-1, 0], device=ctx.device):
        batch = checked(loader(index), data)
        assert (batch.n_id[: batch.batch_size].tolist(), batch.input_id.tolist()) == (
            [30, 5],
            [2, 0],
        )
    assert loader.filter_fn(loader.collate_fn([1])).n_id[0] == 3
    assert [b.e_id.tolist() for b in loader] == [b.e_id.tolist() for b in twin]
    with pytest.raises(IndexError, match="include 3, but the loader has 3 inputs"):
        loader([0, 3])
    batch = checked(LinkNeighborLoader(data, [2])([7, 4]), data)
    assert torch.equal(batch.n_id[batch.edge_label_index], data.edge_index[:, [7, 4]])


def test_ranks_call_together_each_with_its_own_indices(pair):
    def job(ctx):
        data = plain()
        loader = NeighborLoader(stores(ctx, data, "distributed"), [2, 2])
        with pytest.raises(IndexError, match="include 32"):
            loader([32 * ctx.rank])
        with pytest.raises(ValueError, match="cannot be given on several ranks"):
            NeighborLoader(data, [2], sampler=[0])
        with pytest.raises(TypeError, match="shares its inputs out itself"):
            list(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))
        batch = checked(loader([4, 9][: 2 * ctx.rank]), data)
        return batch.n_id[: batch.batch_size].tolist()

    assert pair.run(job) == [[], [4, 9]]


def test_a_lone_rank_follows_one_of_torchs_samplers(ctx):
    sampler = DistributedSampler(range(32), 3, 1)
    batches = BatchSampler(sampler, 4, drop_last=False)
    for options in {"sampler": sampler, "batch_size": 4}, {"batch_sampler": batches}:
        loader = NeighborLoader(plain(), [2], **options)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert [batch.n_id[: batch.batch_size].tolist() for batch in loader] == list(batches)
        assert len(loader) == 3


def others_stores(data, layout="coo"):
    features, edges = MyFeatureStore(), MyGraphStore()
    for store in data.stores:
        for name, value in store.items():
            if name != "edge_index":
                features[store._key, name, None] = value
            elif layout == "coo":
                edges.put_edge_index(tuple(value), store._key, "coo", size=store.size())
            else:
                pointers = torch.searchsorted(value[1], torch.arange(store.size(1) + 1))
                edges.put_edge_index((value[0], pointers), store._key, "csc")
    return features, edges


def check_any_stores(ctx):
    for data, kind in (plain().sort(sort_by_row=False), None), (shop(), BUYS):
        ours, theirs = stores(ctx, data), others_stores(data)
        forms = [theirs, (ours[0], theirs[1]), (theirs[0], ours[1])]
        forms += [] if kind else [others_stores(data, "csc")]
        found = []
        for given in data, *forms:
            with NeighborLoader(given, [3, 2], kind and "item", batch_size=8, seed=0) as loader:
                batches = [checked(batch, data) for batch in loader]
            found.append([sides(batch, kind)[1].e_id.tolist() for batch in batches])
        assert all(each == found[0] for each in found) and all(found[0])


def test_any_feature_store_and_graph_store_give_the_batches_of_the_data(ctx):
    check_any_stores(ctx)
    data = plain()
    del data.edge_attr  # a Data is both kinds of store, but lists only its nodes' attributes
    assert checked(NeighborLoader((data, data), [-1])(range(32)), data).num_edges == 150


def test_so_they_do_on_several_ranks_if_each_has_the_whole(pair):
    def job(ctx):
        check_any_stores(ctx)
        with pytest.raises(ValueError, match="different edges"):
            NeighborLoader(others_stores(plain(edges=100 + ctx.rank)), [2])

    pair.run(job)


@pytest.mark.filterwarnings("ignore:.*torch_geometric.distributed")
def test_pygs_local_stores_keep_edges_with_their_attributes_and_must_not_be_partitions(ctx):
    local = pytest.importorskip("torch_geometric.distributed")

    def given(first_node=0, first_edge=0):
        nodes, edges = torch.arange(32) + first_node, torch.arange(150)
        return (
            local.LocalFeatureStore.from_data(nodes, data.x, data.y, edges, data.edge_attr),
            local.LocalGraphStore.from_data(edges + first_edge, data.edge_index, 32),
        )

    data = plain()
    assert checked(NeighborLoader(given(), [-1])(range(32)), data).num_edges == 150
    with pytest.raises(ValueError, match="are not 0, 1, 2"):
        NeighborLoader(given(first_node=32), [2])
    with pytest.raises(ValueError, match="only some edge ids"):
        NeighborLoader(given(first_edge=150), [2])


def test_a_hetero_data_may_have_no_edges(ctx):
    data = HeteroData(user={"x": torch.arange(5.0), "time": torch.arange(5)}, item={"num_nodes": 3})
    for fanouts, options in [
        ({}, {}),
        ([2], {"time_attr": "time"}),
        ([2], {"directed": False}),
        ([2], {"subgraph_type": "bidirectional"}),
        ([2], {"transform_sampler_output": lambda out: out}),
    ]:
        (batch,) = NeighborLoader(data, fanouts, ("user", [4, 1]), batch_size=2, **options)
        assert (batch["user"].x.tolist(), batch["item"].num_nodes) == ([4, 1], 0)
        assert batch.edge_types == []
    links = torch.tensor([[4, 0], [2, 2]])
    (batch,) = LinkNeighborLoader(data, [], (("user", "item"), links), batch_size=2)
    sources, targets = batch["user", "item"].edge_label_index
    assert [batch["user"].n_id[sources].tolist(), batch["item"].n_id[targets].tolist()] == (
        links.tolist()
    )
    assert data.edge_types == []
    for fanouts, options, error, words in [
        (5, {}, TypeError, "a list with a number for each hop"),
        ([-2], {}, ValueError, "a fanout"),
        ([2], {"temporal_strategy": "first"}, ValueError, "'uniform' or 'last'"),
        ([2], {"time_attr": "time", "time_window": -1}, ValueError, "from 0 up"),
    ]:
        with pytest.raises(error, match=words):
            NeighborLoader(data, fanouts, "user", **options)


@pytest.mark.parametrize("owner", ["item", BOUGHT], ids=["nodes", "edges"])
def test_times_may_be_a_column(ctx, owner):
    data = HeteroData(user={"x": torch.zeros(1, 1)}, item={"x": torch.zeros(3, 1)})
    data[BOUGHT].edge_index = torch.tensor([[0, 1, 2], [0, 0, 0]])
    data[owner].time = torch.tensor([[1], [5], [9]])
    moment, link = torch.tensor([[5]]), torch.tensor([[0], [0]])
    for given in data, data.clone().to(ctx.device), stores(ctx, data), others_stores(data):
        (nodes,) = NeighborLoader(given, [-1], ("user", [0]), moment, time_attr="time")
        (links,) = LinkNeighborLoader(given, [-1], (BOUGHT, link), None, moment, time_attr="time")
        assert nodes[owner].time.tolist() == [[1], [5]]
        assert links[BOUGHT].e_id.tolist() == [0, 1]


def test_under_a_launcher_without_init_a_loader_works_alone_but_the_stores_refuse(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for store in FeatureStore, GraphStore:
        with pytest.raises(RuntimeError, match=r"one of 2.*sm\.init\(\)"):
            store()
    data = shop()
    data["item"].time = torch.arange(20).view(-1, 1)
    for given in data, others_stores(data):
        with NeighborLoader(given, [2], "item", time_attr="time", batch_size=8) as loader:
            assert [checked(batch, data)["item"].batch_size for batch in loader] == [8, 8, 4]
        with LinkNeighborLoader(given, [2], BUYS, batch_size=60) as loader:
            assert [len(batch[BUYS].input_id) for batch in loader] == [60]
    with infer_layerwise([lambda x, edges: x], plain()) as x:
        assert isinstance(x, sm.DistTensor) and torch.equal(x.gather(torch.arange(32)), plain().x)
