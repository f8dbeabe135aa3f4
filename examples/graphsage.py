"""Classify a graph's nodes with GraphSAGE, straight from Parquet.

    python graphsage.py [FOLDER]
    torchrun --nproc-per-node 2 graphsage.py [FOLDER]

The folder has nodes.parquet (id from 0, features, label, and split: "train" or "test") and
edges.parquet (src, dst). With no folder, a small graph is made up.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import spanmem as sm
from spanmem.pyg import FeatureStore, GraphStore, NeighborLoader

EPOCHS = 40


def classify(ctx: sm.Context, folder: Path) -> float:
    """Trains, and gives the accuracy on the test nodes."""
    nodes = sm.read_parquet(folder / "nodes.parquet")
    edges = sm.read_parquet(folder / "edges.parquet")
    classes = nodes.group_by().agg(top=("label", "max")).collect()["top"][0].as_py() + 1

    # The graph, features and labels are shared out: no rank holds all of them.
    graph = sm.Graph.from_dataset(edges, num_nodes=nodes.count())
    features = FeatureStore()
    features[None, "x", None] = x = sm.DistTensor.from_dataset(nodes, values="features", ids="id")
    features[None, "y", None] = sm.DistTensor.from_dataset(nodes, values="label", ids="id")
    stores = features, GraphStore.from_graph(graph)

    def split(name: str) -> torch.Tensor:
        ids = nodes.select("id", "split").filter(lambda t: t["split"] == name).collect()["id"]
        return torch.tensor(ids.to_numpy())

    # Every rank names all the seeds, and the loader gives it its share.
    training = NeighborLoader(stores, [5, 5], split("train"), batch_size=256, shuffle=True)
    testing = NeighborLoader(stores, [25, 25], split("test"), batch_size=512)

    torch.manual_seed(ctx.rank)
    model = GraphSAGE(x.shape[1], 64, 2, classes, dropout=0.8).to(ctx.device)
    if ctx.size > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, weight_decay=2e-3)

    def predict(batch: Data) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores and labels of its seeds, which are its first nodes."""
        scores = model(normalize(batch.x), batch.edge_index)
        return scores[: batch.batch_size], batch.y[: batch.batch_size]

    for _ in range(EPOCHS):
        for batch in training:
            cross_entropy(*predict(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    counts = torch.zeros(2, device=ctx.device)
    with torch.no_grad():
        for batch in testing:
            scores, labels = predict(batch)
            counts[0] += (scores.argmax(1) == labels).sum()
            counts[1] += len(labels)
    right, tested = sm.all_reduce(counts).tolist()
    return right / tested


def make_up(folder: Path, nodes: int = 2000, classes: int = 4) -> None:
    """A node's own features say little of its class, but most of its neighbours share it."""
    rng = np.random.default_rng(0)
    ids = np.arange(nodes)
    labels = ids % classes
    features = np.eye(classes, 16)[labels] + rng.normal(size=(nodes, 16))
    split = np.where(ids < nodes // 2, "train", "test")
    columns = {"id": ids, "features": list(np.float32(features)), "label": labels, "split": split}
    pq.write_table(pa.table(columns), folder / "nodes.parquet")
    src, dst = rng.integers(nodes, size=(2, 20 * nodes))
    dst = np.where(rng.random(len(dst)) < 0.8, dst - labels[dst] + labels[src], dst)
    pq.write_table(pa.table({"src": src, "dst": dst}), folder / "edges.parquet")


def main(folder: str | None = None) -> None:
    with sm.init() as ctx, tempfile.TemporaryDirectory() as scratch:
        if not folder:
            if ctx.rank == 0:
                make_up(Path(scratch))
            folder = sm.broadcast(scratch)
        if ctx.size > 1:  # NCCL refuses ranks that share a GPU
            gpus = torch.cuda.device_count() if ctx.device == "cuda" else 0
            enough = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
            dist.init_process_group("nccl" if enough else "gloo")
        accuracy = classify(ctx, Path(folder))
        if ctx.rank == 0:
            print(f"test accuracy {accuracy:.3f}")
        if ctx.size > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
