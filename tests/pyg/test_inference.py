"""Inference a layer at a time gives what a full forward pass gives."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Data
from torch_geometric.nn import GAT, GCN, GraphConv, GraphSAGE, HeteroConv, SAGEConv, TAGConv

import spanmem as sm
from spanmem.pyg import NeighborLoader, infer_layerwise
from tests.pyg.graphs import BOUGHT, BUYS, KNOWS, plain, shop, stores


def made(kind, *sizes, **options):
    torch.manual_seed(0)
    return kind(*sizes, **options).eval()


def assert_rows(tensor, wanted):
    with tensor:
        found = tensor.gather(torch.arange(len(tensor)))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def check_pygs_inference(ctx):
    data, model = plain(), made(GraphSAGE, 4, 8, 2, 3)
    wanted = model(data.x, data.edge_index)
    with NeighborLoader(data, [-1], batch_size=7, shuffle=True, drop_last=True) as loader:
        found = [model.inference(loader), model.inference(loader, cache=True)]
        model.to(ctx.device)
        found.append(model.inference(loader, ctx.device))
        found.append(model.inference(loader, ctx.device, ctx.device, cache=True).cpu())
        assert sum(batch.batch_size for batch in loader) == 28 // ctx.size
    for each in found:
        torch.testing.assert_close(each, wanted, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="every node once and in order"):
        model.inference(NeighborLoader(data, [-1], torch.arange(32).flip(0)), ctx.device)


def test_pygs_own_inference_gets_every_node_in_order(ctx):
    check_pygs_inference(ctx)


@pytest.mark.slow
def test_so_it_does_on_each_of_several_ranks(pair):
    pair.run(check_pygs_inference)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(GraphSAGE, {"norm": "batch_norm", "jk": "last"}), (GCN, {}), (GAT, {"heads": 2})],
)
def test_a_basic_model_is_run_into_a_dist_tensor(ctx, kind, options):
    data, model = plain(), made(kind, 4, 8, 3, 2, **options)
    wanted = model(data.x, data.edge_index)
    assert_rows(infer_layerwise(model.to(ctx.device), data, batch_size=5), wanted)


def test_ranks_share_the_work_even_if_there_are_fewer_nodes_than_steps(pair):
    def job(ctx):
        for data, size in (plain(), 5), (plain(3, 5), 1):
            model = made(GraphSAGE, 4, 8, 2)
            wanted, given = model(data.x, data.edge_index), stores(ctx, data, "distributed")
            options = {"batch_size": size, "layout": "distributed"}
            found = infer_layerwise(model.to(ctx.device), given, **options)
            assert found.layout == "distributed"
            assert_rows(found, wanted)

    pair.run(job)


def test_layers_of_a_heterogeneous_graph_take_and_give_dicts(pair):
    def job(ctx):
        torch.manual_seed(0)
        data = shop()
        sizes = {BUYS: (4, 3), BOUGHT: (3, 4), KNOWS: (4, 4)}
        first = HeteroConv({kind: SAGEConv(sizes[kind], 6) for kind in sizes}).eval()
        last = HeteroConv({kind: SAGEConv(6, 2) for kind in (BOUGHT, KNOWS)}).eval()
        wanted = last(first(data.x_dict, data.edge_index_dict), data.edge_index_dict)
        layers = [first.to(ctx.device), last.to(ctx.device)]
        found = infer_layerwise(layers, data, {"user": "x", "item": data["item"].x}, batch_size=6)
        assert list(found) == ["user"]
        assert_rows(found["user"], wanted["user"])

    pair.run(job)


def test_the_input_may_be_a_dist_tensor_or_a_function_and_edges_may_have_weights(ctx):
    data, conv = plain(), made(GraphConv, 4, 3)
    data.edge_weight = data.edge_attr[:, 0]
    wanted = conv(data.x, data.edge_index, data.edge_weight)
    with sm.DistTensor((32, 4), "float32") as x:
        x.scatter(torch.arange(32), data.x)
        for source in x, torch.nn.Embedding.from_pretrained(data.x).to(ctx.device):
            layers = [conv.to(ctx.device)]
            assert_rows(infer_layerwise(layers, data, source, edge_attrs=["edge_weight"]), wanted)


def test_a_layer_that_reads_beyond_its_hops_is_refused_until_it_has_more(ctx):
    data, conv = plain(), made(TAGConv, 4, 3, K=2, normalize=False)
    wanted, layers = conv(data.x, data.edge_index), [conv.to(ctx.device)]
    with pytest.raises(ValueError, match="TAGConv reads 2 hops, so it needs hops=2"):
        infer_layerwise(layers, data, batch_size=4)
    assert_rows(infer_layerwise(layers, data, batch_size=4, hops=2), wanted)


def sparse(nodes=200, isolated=100):
    """Return a directed graph whose first nodes have no edges, and whose hops stay small."""
    generator = torch.Generator().manual_seed(0)
    edges = torch.randint(isolated, nodes, (2, 2 * (nodes - isolated)), generator=generator)
    return Data(x=torch.randn(nodes, 4, generator=generator), edge_index=edges)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("conv", "hops"),
    [
        (made(gnn.GCNConv, 4, 3), None),
        (made(gnn.GCNConv, 4, 3, add_self_loops=False), None),
        (made(gnn.LGConv), None),
        (made(gnn.GCN2Conv, 4, 0.1), None),
        (made(gnn.FAConv, 4), None),
        (made(gnn.EGConv, 4, 8), None),
        (made(gnn.SGConv, 4, 3, K=2), 3),
        (made(gnn.SSGConv, 4, 3, 0.1, K=2), 3),
        (made(gnn.APPNP, 3, 0.1), 4),
        (made(gnn.TAGConv, 4, 3, K=2), 3),
        (made(gnn.ARMAConv, 4, 3, num_layers=2), 3),
        (made(gnn.MixHopConv, 4, 3), 3),
        (made(gnn.GatedGraphConv, 4, 2), 2),
        (made(gnn.AntiSymmetricConv, 4, num_iters=2), 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_hops_of_pygs_layers_are_known_even_inside_a_function(ctx, conv, hops):
    def layer(x, edges):
        inputs = (x, x) if isinstance(conv, gnn.GCN2Conv | gnn.FAConv) else (x,)
        return conv.to(x.device)(*inputs, edges).relu()

    data = sparse()
    wanted = layer(data.x, data.edge_index)
    assert_rows(infer_layerwise([layer], data, batch_size=25, hops=hops), wanted)
    with pytest.raises(ValueError, match=f"needs hops={hops or 2}"):
        infer_layerwise([layer], data, hops=(hops or 2) - 1)


def test_a_layer_of_unknown_depth_is_tried_on_nodes_that_have_neighbours(ctx):
    def twice(x, edges):
        return conv(conv(x, edges), edges)

    data, conv = sparse(50_000, 49_960), made(SAGEConv, 4, 4)
    wanted = twice(data.x, data.edge_index)
    conv.to(ctx.device)
    with pytest.raises(ValueError, match="give a larger hops="):
        infer_layerwise([twice], data, batch_size=20_000)
    assert_rows(infer_layerwise([twice], data, batch_size=20_000, hops=2), wanted)


def test_a_module_inside_a_function_is_refused_before_it_changes(ctx):
    cached, norm = made(gnn.GCNConv, 4, 4, cached=True), torch.nn.BatchNorm1d(4)
    with pytest.raises(ValueError, match="cached=False"):
        infer_layerwise([lambda x, edges: cached(x, edges)], sparse())
    with pytest.raises(ValueError, match="training mode"):
        infer_layerwise([lambda x, edges: norm(x)], sparse())
    assert cached._cached_edge_index is None and norm.num_batches_tracked == 0
    assert norm(torch.ones(2, 4)).shape == (2, 4)  # the check is gone


@pytest.mark.slow
def test_features_are_not_read_for_nodes_that_only_count_towards_degrees(pair):
    def job(ctx):
        nodes, sizes = torch.arange(400), []
        spokes = torch.stack([nodes[4:], nodes[4:] % 4])
        data = sparse(400)
        data.edge_index = torch.cat([spokes, spokes.flip(0)], 1)

        def read(ids):
            sizes.append(len(ids))
            return data.x.to(ids.device)[ids]

        model = made(GCN, 4, 3, 1)
        wanted, given = model(data.x, data.edge_index), stores(ctx, data, "distributed")
        assert_rows(infer_layerwise(model.to(ctx.device), given, read, batch_size=20), wanted)
        return sizes[-9:]  # all of the pass but its first step, which has the hubs

    assert pair.run(job) == [[20 + 4 + 1] * 9] * 2


def test_a_gcn_of_one_edge_type_is_exact_in_a_heterogeneous_graph(ctx):
    data, conv = shop(), made(gnn.GCNConv, 4, 3)
    wanted, layer = conv(data["user"].x, data[KNOWS].edge_index), HeteroConv({KNOWS: conv}).eval()
    assert_rows(infer_layerwise([layer.to(ctx.device)], data, batch_size=4)["user"], wanted)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model_is_unwrapped_and_one_from_to_hetero_is_given_whole(ctx):
    data, model = plain(), made(GCN, 4, 8, 2)
    wanted = model(data.x, data.edge_index)
    compiled = torch.compile(model.to(ctx.device), backend="eager")
    assert_rows(infer_layerwise(compiled, data, batch_size=8), wanted)

    data, model = shop(), made(GraphSAGE, -1, 8, 2)
    with pytest.raises(TypeError, match="GraphSAGE is for a homogeneous graph"):
        infer_layerwise(model, data)
    model = gnn.to_hetero(model, data.metadata()).eval()
    wanted = model(data.x_dict, data.edge_index_dict)
    with pytest.raises(TypeError, match=r"give \[model\] with its depth as hops="):
        infer_layerwise(model, data)
    found = infer_layerwise([model.to(ctx.device)], data, batch_size=4, hops=2)
    for kind in "user", "item":
        assert_rows(found[kind], wanted[kind])


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (GraphSAGE(4, 8, 2), {}, ValueError, r"call eval\(\)"),
        (made(GraphSAGE, 4, 8, 2, jk="cat"), {}, ValueError, "all layers at once"),
        (made(GraphSAGE, 4, 8, 2, norm="layer_norm"), {}, ValueError, "normalises over"),
        ([lambda x, edges: x - x.mean(0)], {}, ValueError, "normalise over"),
        ([made(gnn.ChebConv, 4, 3, 2)], {"hops": 4}, ValueError, "out-edges"),
        ([made(SAGEConv, 4, 3, flow="target_to_source")], {}, ValueError, "out-edges"),
        ([lambda x, edges: x + torch.arange(len(x)).to(x)[:, None]], {}, ValueError, "other rows"),
        (made(GCN, 4, 8, 2, cached=True), {}, ValueError, "cached=False"),
        (made(GCN, 4, 8, 2), {"edge_attrs": ["edge_attr"]}, ValueError, "no edge attributes"),
        (made(GCN, 4, 8, 2), {"x": "z"}, KeyError, "attributes are"),
        (made(GCN, 4, 8, 2), {"x": torch.ones(3, 4)}, ValueError, "3 rows, for 32 nodes"),
        (made(SAGEConv, 4, 8), {}, TypeError, "a function of x and edge_index for each layer"),
        ([lambda x, edges: x[:1]], {}, ValueError, "a row for each"),
    ],
)
def test_what_would_differ_from_a_full_pass_is_refused(ctx, model, options, error, words):
    model = model if isinstance(model, list) else model.to(ctx.device)
    with pytest.raises(error, match=words):
        infer_layerwise(model, plain(), batch_size=2, **options)
