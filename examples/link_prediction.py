"""Predict which items users will buy, from trained embeddings and a heterogeneous graph.

    python link_prediction.py
    torchrun --nproc-per-node 2 link_prediction.py

The purchases are made up, with enough noise that no model can reach an AUC much above 0.9.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv

import spanmem as sm
from spanmem.pyg import LinkNeighborLoader

NODES = {"user": 2000, "item": 500}
BUYS, BOUGHT_BY = ("user", "buys", "item"), ("item", "bought_by", "user")
WIDTH, EPOCHS = 32, 8


class Model(torch.nn.Module):
    """The embeddings' rows are shared out among the ranks, and DDP copies only the layers."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = torch.nn.ModuleDict(
            {kind: sm.torch.Embedding(count, WIDTH, init=0.1) for kind, count in NODES.items()}
        )
        self.first, self.second = (
            HeteroConv({kind: SAGEConv(WIDTH, WIDTH) for kind in (BUYS, BOUGHT_BY)})
            for _ in range(2)
        )

    def forward(self, ids: dict[str, Tensor], edges: dict, links: Tensor) -> Tensor:
        x = {kind: embedding(ids[kind]) for kind, embedding in self.embeddings.items()}
        x = {kind: rows.relu() for kind, rows in self.first(x, edges).items()}
        x = self.second(x, edges)
        return (x["user"][links[0]] * x["item"][links[1]]).sum(1)


def purchases(count: int = 40_000, tastes: int = 10) -> Tensor:
    """Distinct pairs of user and item, the same on every rank. Nine in ten share a taste."""
    torch.manual_seed(0)
    users, items = (torch.randint(nodes, (count,)) for nodes in NODES.values())
    items = torch.where(torch.rand(count) < 0.9, items - items % tastes + users % tastes, items)
    pairs = torch.stack([users, items]).unique(dim=1)
    return pairs[:, torch.randperm(pairs.shape[1])]


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a true link scores above a false one."""
    true, false = scores[labels == 1], scores[labels == 0].sort().values
    return torch.searchsorted(false, true).double().mean().item() / len(false)


def predict(ctx: sm.Context) -> float:
    """Trains, and gives the AUC on links that are neither in the graph nor trained on."""
    held_out, trained_on, known = purchases().tensor_split([4000, 14_000], dim=1)
    data = HeteroData()
    for kind, count in NODES.items():
        data[kind].num_nodes = count
    data[BUYS].edge_index, data[BOUGHT_BY].edge_index = known, known.flip(0)

    # Every rank names all the links. The loader gives it its share, and a random pair for each.
    options = {"num_neighbors": [10, 5], "batch_size": 512, "neg_sampling_ratio": 1.0}
    training = LinkNeighborLoader(
        data, edge_label_index=(BUYS, trained_on), shuffle=True, **options
    )
    testing = LinkNeighborLoader(data, edge_label_index=(BUYS, held_out), **options)

    model = Model().to(ctx.device)
    optimizers = [
        sm.torch.Adam(list(model.embeddings.values()), lr=0.03),
        torch.optim.Adam(model.parameters(), lr=0.01),
    ]
    if ctx.size > 1:
        model = DistributedDataParallel(model)

    def score(batch: HeteroData) -> tuple[Tensor, Tensor]:
        links = batch[BUYS]
        scores = model(batch.n_id_dict, batch.edge_index_dict, links.edge_label_index)
        return scores, links.edge_label

    for _ in range(EPOCHS):
        for batch in training:
            torch.nn.functional.binary_cross_entropy_with_logits(*score(batch)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        scored = torch.cat([torch.stack(score(batch)) for batch in testing], dim=1)
    return auc(*torch.cat(sm.all_gather(scored.cpu()), dim=1))


def main() -> None:
    with sm.init() as ctx:
        if ctx.size > 1:  # NCCL refuses ranks that share a GPU
            gpus = torch.cuda.device_count() if ctx.device == "cuda" else 0
            enough = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
            dist.init_process_group("nccl" if enough else "gloo")
        area = predict(ctx)
        if ctx.rank == 0:
            print(f"held-out AUC {area:.3f}")
        if ctx.size > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
