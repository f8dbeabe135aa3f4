"""The model and training loop that our loaders and WholeGraph feed."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch_geometric.nn import SAGEConv

from benchmarks.graph_work import CLASSES, FEATURES, Layers, Work

BATCH = 1024
_HIDDEN, _LEARNING_RATE = 256, 0.003
_TIMED_EPOCHS = 3  # after one to warm up

Batch = tuple[Tensor, Layers, Tensor]
"""The features of a sample's nodes, the sample, and the labels of its seeds."""


class _GraphSAGE(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = itertools.pairwise([FEATURES, _HIDDEN, _HIDDEN, CLASSES])
        self.convs = torch.nn.ModuleList(itertools.starmap(SAGEConv, widths))

    def forward(self, x: Tensor, layers: Layers) -> Tensor:
        for depth, conv in enumerate(self.convs):
            x = x.relu() if depth else x
            x = conv((x, x[: layers.targets[depth]]), layers.edges[depth])
        return x


def shuffled(seeds: Tensor) -> Iterable[Tensor]:
    return seeds[torch.randperm(len(seeds), device=seeds.device)].split(BATCH)


def time_epochs(work: Work, epoch: Callable[[], Iterable[Batch]]) -> tuple[float, list[float]]:
    """The seconds, and then a batch's mean nodes and edges, and the first and last epoch's loss."""
    torch.manual_seed(0)
    model = _GraphSAGE().to(work.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=_LEARNING_RATE, fused=True)
    sizes, losses = [], []

    def train() -> None:
        steps = []
        for x, layers, labels in epoch():
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x, layers), labels)
            loss.backward()
            optimizer.step()
            steps.append(loss.detach())
            sizes.append((len(x), layers.edge_count))
        losses.append(torch.stack(steps).mean().item())

    taken = [work.seconds(train) for _ in range(1 + _TIMED_EPOCHS)]
    if not losses[-1] < min(losses[0], 0.95 * math.log(CLASSES)):  # guessing gives the logarithm
        raise AssertionError(f"the model has not learned: its losses are {losses}")
    means = [statistics.fmean(column) for column in zip(*sizes, strict=True)]
    return statistics.median(taken[1:]), [*means, losses[0], losses[-1]]
