"""The pages on graphs, sampling and PyG."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.docs.snippet import shows
from tests.workers import needs

BUYS, KNOWS = ("user", "buys", "item"), ("user", "knows", "user")
SRC, DST = [1, 2, 3, 4], [0, 1, 2, 3]  # a chain, so every draw is certain
X = np.arange(5, dtype="float32")[:, None]
pyg = needs("torch_geometric")


@pytest.fixture
def chain(ctx):
    features = sm.DistTensor(X.shape, X.dtype)
    features.scatter(np.arange(5), X)
    return {"g": sm.Graph.from_edges(SRC, DST), "features": features}


@pytest.fixture
def data():
    import torch
    from torch_geometric.data import Data

    mask = torch.arange(5) == 0
    edges = torch.tensor([SRC, DST])
    return Data(x=torch.tensor(X), edge_index=edges, train_mask=mask, test_mask=~mask)


@shows("graphs.md", 'read_parquet("follows")')
def test_from_parquet(snippet, ctx):
    pq.write_table(pa.table({"follower": ["b", "c"], "followed": ["a", "a"]}), "follows")
    snippet.run().job(ctx)
    assert sm.Graph.load("graph").sample([0], [-1]).nodes.tolist() == [0, 1, 2]


@shows("graphs.md", "sm.Graph.from_edges(src")
def test_the_constructors(snippet, ctx):
    graphs = snippet.run_signatures(src=SRC, dst=DST, ds=sm.from_arrow({"src": SRC, "dst": DST}))
    assert [(g.num_nodes, g.num_edges) for g in graphs.shown] == [(5, 4)] * 2


@shows("graphs.md", "with_weights(")
def test_other_weights_and_times(snippet, chain):
    draws = "a, b = weighted.sample([0], weighted=True), timed.sample([0], seed_times=[1])"
    given = {"values": np.array([1.0, 1, 0, 1]), "born": np.arange(5), "g": chain["g"]}
    names = snippet.swap({"...": draws}).run(**given)
    assert (names.a.nodes.tolist(), names.b.nodes.tolist()) == ([0, 1, 2], [0, 1])


@shows("graphs.md", "users.join(g.node_map")
def test_features_in_index_order(snippet, ctx):
    pq.write_table(pa.table({"id": ["c", "a", "b"], "features": [[3], [1], [2]]}), "users")
    g = snippet.run(edges=sm.from_arrow({"src": ["c"], "dst": ["a"]})).g
    assert g.node_attrs["x"].gather([0, 1, 2]).tolist() == [[1], [2], [3]]


@shows("graphs.md", "HeteroGraph.from_edges(")
def test_several_types(snippet, ctx):
    edges = sm.from_arrow({"src": SRC, "dst": DST, "at": SRC})
    graphs = {"g1": sm.Graph.from_edges(SRC, DST, (5, 4)), "g2": sm.Graph.from_edges(SRC, DST)}
    columns = {"user": SRC, "item": DST, "a": SRC, "b": DST, "price": SRC}
    h = snippet.run(orders=edges, friends=edges, **graphs, **columns).h
    assert h.num_nodes == {"user": 5, "item": 4}


@shows("graphs.md", "sm.Graph.load(")
def test_saving(snippet, chain):
    g = snippet.run(**chain).g
    assert (g.location, g.num_edges) == ("cpu", 4)


@shows("sampling.md", "s = g.sample(seeds, [15")
def test_a_subgraph(snippet, chain):
    names = snippet.run(seeds=[1], model=lambda x, edge_index: x + edge_index.shape[1], **chain)
    assert (names.s.nodes.tolist(), names.scores.tolist()) == ([1, 2, 3, 4], [[4]])


@shows("sampling.md", "sample_blocks(")
def test_blocks(snippet, chain):
    def take_the_neighbours(both, edge_index):
        sources, targets = both
        found = np.zeros_like(targets)
        found[edge_index[1]] = sources[edge_index[0]]
        return found

    assert snippet.run(seeds=[0], convs=[take_the_neighbours] * 3, **chain).x.tolist() == [[3]]


@shows("sampling.md", "temporal_strategy=")
def test_the_arguments(snippet, chain):
    (sample,) = snippet.run_signatures(seeds=[0], **chain).shown
    assert sample.nodes.tolist() == [0, 1, 2, 3]


@shows("sampling.md", "h.sample(")
def test_sampling_several_types(snippet, ctx):
    types = {"buys": BUYS, "bought_by": ("item", "bought_by", "user"), "knows": KNOWS}
    edges = dict(zip(types.values(), [([1], [7]), ([7], [0]), ([2], [0])], strict=True))
    names = snippet.run(h=sm.HeteroGraph.from_edges(edges), users=[0], **types)
    assert [found.tolist() for found in names.shown[0]] == [[7], [[1], [0]]]


@shows("sampling.md", "sample_links(")
def test_links(snippet, chain):
    scores = snippet.run(src=[2], dst=[3], model=lambda x, edge_index: x, **chain).scores
    assert (len(scores), scores[0]) == (2, 6)


@pyg
@shows("README.md", "NeighborLoader(")
def test_the_loader_in_the_readme(snippet, ctx, data):
    (batch,) = snippet.run(data=data).loader
    assert sorted(batch.n_id.tolist()) == [0, 1, 2, 3, 4] and batch.num_edges == 4


@pyg
@shows("pyg.md", "data.train_mask")
def test_a_loop(snippet, ctx, data, device):
    scores = snippet.run(data=data, model=lambda x, edge_index: x + x.sum()).scores
    assert (scores.tolist(), scores.device.type) == ([[3]], device)


@pyg
@shows("pyg.md", "(buys, links)")
def test_a_loader_of_links(snippet, ctx):
    import torch
    from torch_geometric.data import HeteroData

    data, links = HeteroData(), torch.tensor([SRC, DST])
    data["user"].num_nodes, data["item"].num_nodes, data[BUYS].edge_index = 5, 4, links
    given = {"data": data, "buys": BUYS, "links": links[:, :2]}
    (batch,) = snippet.run(LinkNeighborLoader=sm.pyg.LinkNeighborLoader, **given).loader
    assert batch[BUYS].edge_label.tolist() == [1, 1, 0, 0]


@pyg
@shows("pyg.md", "reverse_edge_type=bought_by")
def test_leaving_the_links_out(snippet, ctx):
    import torch
    from torch_geometric.data import HeteroData

    data, bought_by = HeteroData(), ("item", "bought_by", "user")
    data["user"].num_nodes, data["item"].num_nodes = 2, 1
    data[BUYS].edge_index = torch.tensor([[0, 1], [0, 0]])
    data[bought_by].edge_index = data[BUYS].edge_index.flip(0)
    given = {"data": data, "buys": BUYS, "bought_by": bought_by}
    loader = snippet.run(LinkNeighborLoader=sm.pyg.LinkNeighborLoader, **given).loader
    found = [(batch[BUYS].e_id.tolist(), batch[bought_by].e_id.tolist()) for batch in loader]
    assert found == [([1], [1]), ([0], [0])]


@pyg
@shows("pyg.md", "own_seeds")
def test_a_share_for_each_rank(snippet, pair, data):
    def job(ctx):
        given = {"data": data, "NeighborLoader": sm.pyg.NeighborLoader}
        (batch,) = snippet.run(own_seeds=[[0, 1, 2], [4]][ctx.rank], **given).loader
        return sorted(batch.n_id[: batch.batch_size].tolist())

    assert pair.run(job) == [[0, 1, 2], [4]]


@pyg
@shows("pyg.md", "infer_layerwise(")
def test_inference(snippet, ctx, data):
    import torch
    from torch_geometric.nn import GraphSAGE

    torch.manual_seed(0)
    model = GraphSAGE(1, 8, 2, 5)
    wanted = model(data.x, data.edge_index).argmax(1)
    names = snippet.run(model=model.to(ctx.device), data=data, ids=torch.arange(5))
    assert torch.equal(names.classes, wanted)


@pyg
@shows("pyg.md", "ctx=alone")
def test_evaluating_on_one_rank(snippet, pair, data):
    def job(ctx):
        seen = []
        given = {"ctx": ctx, "data": data, "NeighborLoader": sm.pyg.NeighborLoader}
        snippet.run(evaluate=lambda loader: seen.extend(b.batch_size for b in loader), **given)
        return seen

    assert pair.run(job) == [[4], []]


@pyg
@shows("pyg.md", "GraphStore.from_graph(")
def test_stores(snippet, ctx):
    import torch

    src, dst = torch.tensor([SRC, DST])
    given = {"rows": torch.tensor(X), "prices": src * 2, "src": src, "dst": dst, "buys": BUYS}
    given |= {"users": 5, "items": 4, "graph": sm.HeteroGraph.from_edges({BUYS: (SRC, DST)})}
    names = snippet.run(FeatureStore=sm.pyg.FeatureStore, GraphStore=sm.pyg.GraphStore, **given)
    (batch,) = sm.pyg.NeighborLoader((names.features, names.edges), [1], ("item", dst[2:3]))
    assert (batch["user"].x.tolist(), batch[BUYS].price.tolist()) == ([[3]], [6])
