"""Small graphs whose attributes say which node or edge they belong to."""

import torch
from torch_geometric.data import Data, HeteroData

from spanmem.pyg import FeatureStore, GraphStore

BUYS, BOUGHT, KNOWS = (
    ("user", "buys", "item"),
    ("item", "rev_buys", "user"),
    ("user", "knows", "user"),
)


def _edges(sources, targets, count, seed):
    places = torch.randperm(sources * targets, generator=torch.Generator().manual_seed(seed))
    return torch.stack([places[:count] // targets, places[:count] % targets])


def _rows(count, width):
    return torch.arange(count * width).view(count, width) / count


def plain(nodes=32, edges=150):
    return Data(
        x=_rows(nodes, 4),
        y=torch.arange(nodes) % 3,
        edge_index=_edges(nodes, nodes, edges, 0),
        edge_attr=_rows(edges, 2),
    )


def shop(users=12, items=20):
    data = HeteroData()
    data["user"].x, data["item"].x = _rows(users, 4), _rows(items, 3)
    data[BUYS].edge_index = _edges(users, items, 60, 1)
    data[BUYS].edge_attr = _rows(60, 2)
    data[BOUGHT].edge_index = data[BUYS].edge_index.flip(0)
    data[KNOWS].edge_index = _edges(users, users, 30, 2)
    return data


def stores(ctx, data, layout="auto", location="auto"):
    """Each rank puts its part of the data."""
    features, edges = FeatureStore(layout, location, ctx=ctx), GraphStore(layout, location, ctx=ctx)
    for store in data.stores:
        for name, value in store.items():
            own = value.tensor_split(ctx.size, -1 if name == "edge_index" else 0)[ctx.rank]
            if name == "edge_index":
                edges.put_edge_index(own, store._key, "coo", size=store.size())
            else:
                features[store._key, name, None] = own
    return features, edges


def sides(batch, kind):
    """The storages of an edge type's sources, edges and targets."""
    return (batch,) * 3 if kind is None else (batch[kind[0]], batch[kind], batch[kind[2]])


def checked(batch, data):
    """A copy on the host, whose edges and attributes are those that its ids name in the data."""
    batch = batch.clone().cpu()
    batch.validate()
    for kind in data.edge_types if isinstance(data, HeteroData) else [None]:
        (sources, edges, targets), (all_sources, all_edges, all_targets) = (
            sides(each, kind) for each in (batch, data)
        )
        ends = sources.n_id[edges.edge_index[0]], targets.n_id[edges.edge_index[1]]
        assert torch.equal(torch.stack(ends), all_edges.edge_index.cpu()[:, edges.e_id])
        assert torch.equal(sources.x, all_sources.x.cpu()[sources.n_id])
        assert torch.equal(targets.x, all_targets.x.cpu()[targets.n_id])
        if "edge_attr" in all_edges:
            assert torch.equal(edges.edge_attr, all_edges.edge_attr.cpu()[edges.e_id])
    return batch
