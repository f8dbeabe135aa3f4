import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.sampler import NumNeighbors
from torch_geometric.utils import k_hop_subgraph, subgraph, to_undirected, trim_to_layer

import spanmem as sm
from spanmem.pyg import FeatureStore, GraphStore, NeighborLoader
from spanmem.pyg._loaders.schedules import ReplicatedSchedule
from tests.pyg.graphs import BOUGHT, BUYS, KNOWS, checked, plain, shop, stores


def only(loader):
    (batch,) = loader
    return batch.cpu()


@pytest.mark.parametrize("form", ["data", "data on the device", "stores"])
def test_with_all_neighbours_a_batch_is_pygs_k_hop_subgraph(ctx, form):
    data = plain().to(ctx.device if form == "data on the device" else "cpu")
    seeds = torch.tensor([5, 3, 30, 9, 11])
    given = stores(ctx, data) if form == "stores" else data
    with NeighborLoader(given, [-1, -1], seeds, batch_size=2) as loader:
        batches = list(loader)
    assert len(batches) == len(loader) == 3
    for batch, places in zip(batches, torch.arange(5).split(2), strict=True):
        assert type(batch) is Data
        assert {batch[name].device.type for name in ("x", "y", "edge_index")} == {ctx.device}
        batch = checked(batch, data)
        nodes, _, _, used = k_hop_subgraph(seeds[places], 2, data.edge_index.cpu(), directed=True)
        assert sorted(batch.n_id.tolist()) == nodes.tolist()
        assert sorted(batch.e_id.tolist()) == used.nonzero().view(-1).tolist()
        assert torch.equal(batch.n_id[: batch.batch_size], seeds[places])
        assert torch.equal(batch.input_id, places) and torch.equal(batch.y, batch.n_id % 3)
        assert sum(batch.num_sampled_nodes) == batch.num_nodes
        assert sum(batch.num_sampled_edges) == batch.num_edges


def test_a_model_that_trims_its_layers_gives_what_it_does_on_the_whole_graph(ctx):
    data, model = plain().to(ctx.device), GraphSAGE(4, 8, 2).to(ctx.device)
    found = [
        model(
            b.x,
            b.edge_index,
            num_sampled_nodes_per_hop=b.num_sampled_nodes,
            num_sampled_edges_per_hop=b.num_sampled_edges,
        )[: b.batch_size]
        for b in NeighborLoader(data, [-1, -1], batch_size=5)
    ]
    torch.testing.assert_close(torch.cat(found), model(data.x, data.edge_index))


@pytest.mark.parametrize("form", ["data", "stores"])
def test_so_does_a_heterogeneous_one(ctx, form):
    data = shop()
    model = to_hetero(GraphSAGE(-1, 8, 2), data.metadata())
    wanted, model = model(data.x_dict, data.edge_index_dict)["item"], model.to(ctx.device)
    given, found = stores(ctx, data) if form == "stores" else data, []
    for b in NeighborLoader(given, [-1, -1], "item", batch_size=7):
        assert type(checked(b, data)) is HeteroData
        found.append(model(b.x_dict, b.edge_index_dict)["item"][: b["item"].batch_size])
        counts = b.num_sampled_nodes_dict, b.num_sampled_edges_dict
        x, edges, _ = trim_to_layer(1, *counts, b.x_dict, b.edge_index_dict)
        assert len(x["item"]) == b["item"].batch_size and not edges[KNOWS].numel()
    torch.testing.assert_close(torch.cat(found).cpu(), wanted, atol=1e-4, rtol=1e-4)


def test_fanouts_may_differ_by_edge_type(ctx):
    data = shop()
    for fanouts in ({BUYS: [0], BOUGHT: [2], KNOWS: [0]}, NumNeighbors({BOUGHT: [2]}, [0])):
        batch = checked(only(NeighborLoader(data, fanouts, "user", batch_size=12)), data)
        degrees = data[BOUGHT].edge_index[1].bincount().clamp(max=2)
        assert torch.equal(batch[BOUGHT].edge_index[1].bincount(), degrees)
        assert batch[BUYS].num_edges == batch[KNOWS].num_edges == 0


def test_induced_and_bidirectional_subgraphs_are_pygs(ctx):
    data = plain()
    one_way, induced, undirected, both = (
        only(NeighborLoader(data, [2, 2], [1, 2], batch_size=2, seed=1, **options))
        for options in (
            {},
            {"subgraph_type": "induced"},
            {"directed": False},
            {"subgraph_type": "bidirectional"},
        )
    )
    *_, within = subgraph(one_way.n_id, data.edge_index, return_edge_mask=True)
    for batch in (induced, undirected):
        assert torch.equal(checked(batch, data).n_id, one_way.n_id)
        assert torch.equal(batch.e_id.sort().values, within.nonzero().view(-1))
    assert sorted(both.edge_index.T.tolist()) == to_undirected(one_way.edge_index).T.tolist()


def test_so_are_heterogeneous_ones(ctx):
    data = shop()
    induced, both = (
        only(NeighborLoader(data, [2, 1], ("user", [1]), subgraph_type=name))
        for name in ("induced", "bidirectional")
    )
    wanted = data.subgraph(checked(induced, data).n_id_dict)
    for kind in data.edge_types:
        assert sorted(induced[kind].edge_index.T.tolist()) == sorted(
            wanted[kind].edge_index.T.tolist()
        )
    assert both[BUYS].num_edges and torch.equal(
        both[BUYS].edge_index, both[BOUGHT].edge_index.flip(0)
    )


def test_disjoint_seeds_each_have_a_subgraph_of_their_own(ctx):
    data, seeds = plain(), [4, 4, 7]
    batch = checked(only(NeighborLoader(data, [-1, -1], seeds, disjoint=True, batch_size=3)), data)
    assert torch.equal(*batch.batch[batch.edge_index])
    for number, seed in enumerate(seeds):
        wanted = k_hop_subgraph(seed, 2, data.edge_index)[0]
        assert torch.equal(batch.n_id[batch.batch == number].sort().values, wanted)


@pytest.mark.parametrize("form", ["data", "stores"])
@pytest.mark.parametrize("owner", ["item", BOUGHT], ids=["nodes", "edges"])
def test_an_item_later_than_the_seed_is_never_drawn(ctx, owner, form):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.zeros(1, 1), torch.zeros(3, 1)
    data[BOUGHT].edge_index = torch.tensor([[0, 1, 2], [0, 0, 0]])
    data[owner].time = torch.tensor([1, 5, 9])
    given = stores(ctx, data) if form == "stores" else data

    def drawn(fanout, **options):
        seeds, times = ("user", [0] * 20), [5] * 20
        batches = list(NeighborLoader(given, [fanout], seeds, times, time_attr="time", **options))
        assert [batch["user"].seed_time.item() for batch in batches] == times
        return {item for batch in batches for item in batch["item"].n_id.tolist()}

    assert drawn(-1) == drawn(1, seed=0) == {0, 1}
    assert drawn(1, temporal_strategy="last") == {1}


def test_a_seeds_time_is_by_default_its_own(ctx):
    data = plain()
    data.time = torch.arange(32.0).flip(0)
    batch = only(NeighborLoader(data, [-1], time_attr="time", batch_size=32))
    sources, targets = data.time[data.edge_index]
    assert torch.equal(batch.e_id.sort().values, (sources <= targets).nonzero().view(-1))
    assert torch.equal(batch.seed_time, data.time)


def test_edges_without_weight_are_never_drawn(ctx):
    edges = torch.tensor([[1, 2, 3, 4], [0] * 4])
    data = Data(edge_index=edges, edge_weight=torch.tensor([0.0, 1, 0, 2]), num_nodes=5)
    batch = only(NeighborLoader(data, [3], [0], weight_attr="edge_weight"))
    assert sorted(batch.edge_weight.tolist()) == [1, 2]
    assert only(NeighborLoader(data, [9], [0], replace=True)).num_edges == 9


def test_attributes_of_every_kind_come_along(ctx):
    data = plain()
    data.name, data.scale = "plain", torch.ones(1)
    data.words, data.ages = [f"node {n}" for n in range(32)], np.arange(32)
    data.half, data.n_id = data.x.bfloat16(), torch.arange(100, 132)
    data.twin_index = torch.arange(32).repeat(2, 1)
    data.learnt = torch.zeros(32, requires_grad=True)
    (batch,) = NeighborLoader(data, [2], torch.arange(32) == 6)
    ids = (batch.n_id - 100).tolist()
    assert (batch.name, batch.scale.tolist(), batch.input_id.tolist()) == ("plain", [1], [6])
    assert batch.words == [f"node {n}" for n in ids] and batch.ages.tolist() == ids
    assert batch.twin_index.tolist() == [ids, ids]
    assert torch.equal(batch["half"], batch.x.bfloat16())
    batch.learnt.sum().backward()
    assert data.learnt.grad.nonzero().view(-1).tolist() == sorted(ids)


def test_transforms_see_the_sample_and_then_the_batch(ctx):
    def one_edge(sample):
        sample.row, sample.col, sample.edge = sample.row[:1], sample.col[:1], sample.edge[:1]
        return sample

    data = plain()
    options = {"transform_sampler_output": one_edge, "transform": lambda b: [checked(b, data)]}
    ((batch,),) = NeighborLoader(data, [3], [0], input_id=[77], num_workers=4, **options)
    assert (batch.num_edges, batch.input_id.tolist()) == (1, [77])


def test_a_borrowed_graph_brings_its_attributes_and_weights(ctx):
    extras = {"weights": [0, 1, 0], "edge_attrs": {"cost": np.array([7, 8, 9])}}
    with (
        sm.Graph.from_edges([1, 2, 3], [0, 0, 0], **extras) as graph,
        sm.DistTensor(4, "int64") as x,
    ):
        x.scatter([2], [22])
        graph.node_attrs["x"] = x
        pair = FeatureStore(), GraphStore.from_graph(graph)
        batch = only(NeighborLoader(pair, [2], [0], weight_attr="weight"))
    assert (batch.x.tolist(), batch.cost.tolist()) == ([0, 22], [8])


@pytest.mark.filterwarnings("ignore:The node types .* are isolated")
def test_no_seeds_lone_nodes_and_a_type_with_no_edges_give_empty_results(ctx):
    data = shop()
    data[KNOWS].edge_index, data["shop"].num_nodes = torch.empty(2, 0, dtype=torch.int64), 2
    assert list(NeighborLoader(data, [2], ("user", []))) == []
    assert only(NeighborLoader(data, [2], ("user", [0])))[KNOWS].edge_index.shape == (2, 0)
    batch = checked(only(NeighborLoader(data, [2, 2], "shop", batch_size=2)), data)
    assert (batch.num_nodes, batch.num_edges, batch["item"].x.shape) == (2, 0, (0, 3))


def test_drop_last_drops_only_a_batch_that_is_not_full(ctx):
    for count, sizes in (32, [16, 16]), (31, [16]):
        loader = NeighborLoader(plain(), [2], torch.arange(count), batch_size=16, drop_last=True)
        assert [batch.batch_size for batch in loader] == sizes and len(loader) == len(sizes)


def test_ranks_take_equal_steps_with_no_empty_batch_and_repeat_a_seed_only_if_they_must():
    for count, size, ranks, drop in itertools.product(range(20), (1, 2, 5), (1, 2, 3), (0, 1)):
        shares = [ReplicatedSchedule(count, size, True, drop, rank, ranks) for rank in range(ranks)]
        dealt = [steps.plan_epoch(7) for steps in shares]
        batches = [order[part].tolist() for order, parts in dealt for part in parts]
        seeds = [seed for batch in batches for seed in batch]
        assert len(batches) == ranks * len(shares[0])
        assert all((size if drop else 1) <= len(batch) <= size for batch in batches)
        if drop:
            assert len(set(seeds)) == len(seeds) > count - size * ranks
        else:
            assert set(seeds) == set(range(count)) and len(seeds) == max(count, len(batches))


def test_epochs_differ_and_follow_from_a_seed_a_generator_or_torchs_own(ctx):
    data = plain()

    def epochs(start=0, **options):
        loader = NeighborLoader(data, [2, 2], batch_size=16, shuffle=True, **options)
        loader.set_epoch(start)
        return [[batch.n_id.tolist() for batch in loader] for _ in range(2)]

    first, second = epochs(seed=3)
    assert first != second and epochs(seed=3, prefetch=False) == [first, second]
    assert epochs(1, seed=3)[0] == second and epochs(seed=4)[0] != first
    by_generator = epochs(generator=torch.Generator().manual_seed(5))
    torch.manual_seed(5)
    assert epochs() == by_generator != epochs()


def test_loaders_share_a_graph_and_see_changes_to_the_data_from_the_next_epoch(ctx):
    data = plain()
    first, second = (NeighborLoader(d, [-1], batch_size=32) for d in (data, copy.copy(data)))
    assert first._setup.data.graphs[None] is second._setup.data.graphs[None]
    second.close()
    checked(only(first), data)
    data.edge_index[0] = data.edge_index[0].roll(1)
    checked(only(first), data)
    data.x += 1
    checked(only(first), data)
    data.edge_index, data.edge_attr = data.edge_index[:, :50], data.edge_attr[:50]
    assert checked(only(first), data).num_edges == 50
    with pytest.raises(ValueError, match="this NeighborLoader is closed"):
        iter(second)
    with pytest.raises(TypeError, match=r"ctx\.state"):
        pickle.dumps(first)


@pytest.mark.parametrize(
    ("make", "options", "error", "words"),
    [
        (plain, {"input_nodes": [32]}, IndexError, "node 32, but there are 32"),
        (plain, {"input_nodes": [-1]}, IndexError, "node -1"),
        (plain, {"input_nodes": [0.5]}, TypeError, "must be integers"),
        (plain, {"input_nodes": [True]}, ValueError, "mask input_nodes has shape"),
        (plain, {"input_nodes": "user"}, KeyError, "no node types"),
        (plain, {"input_time": [1] * 32}, ValueError, "needs time_attr"),
        (plain, {"time_attr": "when"}, KeyError, "edge_attr, x, y"),
        (plain, {"weight_attr": "y"}, KeyError, "edges are edge_attr"),
        (plain, {"subgraph_type": "all"}, ValueError, "not 'all'"),
        (plain, {"subgraph_type": "induced", "disjoint": True}, ValueError, "cannot be disjoint"),
        (plain, {"temporal_strategy": "first"}, ValueError, "temporal_strategy"),
        (plain, {"num_neighbors": [-2]}, ValueError, "-2"),
        (plain, {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        (plain, {"sampler": iter([0])}, TypeError, "sampler must have a length"),
        (plain, {"sampler": [0], "shuffle": True}, ValueError, "exclusive with shuffle"),
        (plain, {"replicated": False}, ValueError, "needs this rank's own input_nodes"),
        (plain, {"input_end_time": [0]}, ValueError, "as time_window"),
        (plain, {"batchsize": 2}, TypeError, "no argument 'batchsize'"),
        (shop, {}, ValueError, "the types are user, item"),
        (
            shop,
            {"input_nodes": "user", "num_neighbors": {BUYS: [1]}},
            ValueError,
            "lacks edge type",
        ),
        (shop, {"num_neighbors": {("a", "b", "c"): [1]}}, KeyError, "but the graph has"),
        (dict, {}, TypeError, "data must be a Data"),
        (lambda: plain().update({"edge_index": torch.tensor([[40], [0]])}), {}, IndexError, "40"),
    ],
)
def test_bad_arguments_are_refused_at_once(ctx, make, options, error, words):
    with pytest.raises(error, match=words):
        NeighborLoader(make(), **{"num_neighbors": [2]} | options)
