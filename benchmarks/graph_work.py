"""The graph, seeds and timing that we and WholeGraph share. Every process draws the same."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import device_seconds, seconds

FANOUTS = [15, 10, 5]
FEATURES, CLASSES = 100, 47
_NODES, _MEAN_DEGREE, _TRAINING_SEEDS = 2_400_000, 50, 200_000
# The k-th most popular node ends an edge in proportion to (k + _SHIFT) ** -_EXPONENT. So the median
# degree is 20 and the largest 22,000, much as in ogbn-products.
_EXPONENT, _SHIFT = 0.8, 200
_SIGNAL = 0.3  # the spread of the classes' centres, in noise of spread 1
_UNTIMED, _TIMED = 8, 21


@dataclass(frozen=True)
class Layers:
    """A sample, outermost layer first. A layer's targets are the first of ``nodes``."""

    nodes: Tensor
    edges: list[Tensor]
    targets: list[int]

    @property
    def edge_count(self) -> int:
        return sum(edges.shape[1] for edges in self.edges)


@dataclass(frozen=True)
class Work:
    """``scale`` multiplies the nodes, the edges and the seeds of an epoch."""

    device: str = "cuda"
    scale: float = 1.0

    @property
    def nodes(self) -> int:
        return round(_NODES * self.scale)

    def edges(self) -> tuple[Tensor, Tensor]:
        """Sources and targets, in no order. The same nodes are popular as both."""
        random = self._random(0)
        places = torch.arange(self.nodes, dtype=torch.float64, device=self.device)
        # In integers, because a GPU's running sum of floats differs from run to run.
        ends = ((places + _SHIFT) ** -_EXPONENT * 2.0**44).long().cumsum(0)
        by_popularity = torch.randperm(self.nodes, **random)

        def endpoints() -> Tensor:
            drawn = torch.rand(self.nodes * _MEAN_DEGREE, dtype=torch.float64, **random) * ends[-1]
            return by_popularity[torch.searchsorted(ends[:-1], drawn.long(), right=True)]

        return endpoints(), endpoints()

    def weights(self) -> Tensor:
        """For each edge, above 0 and up to 1."""
        return 1 - torch.rand(self.nodes * _MEAN_DEGREE, **self._random(4))

    def features_and_labels(self) -> tuple[Tensor, Tensor]:
        random = self._random(1)
        labels = torch.randint(CLASSES, (self.nodes,), **random)
        centres = _SIGNAL * torch.randn(CLASSES, FEATURES, **random)
        return centres[labels] + torch.randn(self.nodes, FEATURES, **random), labels

    def training_seeds(self) -> Tensor:
        return torch.randperm(self.nodes, **self._random(2))[: round(_TRAINING_SEEDS * self.scale)]

    def seed_batches(self, size: int) -> Tensor:
        """A row of distinct nodes for each call."""
        draw = partial(torch.randperm, self.nodes, **self._random(3))
        return torch.stack([draw()[:size] for _ in range(_UNTIMED + _TIMED)])

    def seconds(self, action: Callable[[], object]) -> float:
        return device_seconds(action) if self.device == "cuda" else seconds(action)

    def time_sampling(
        self, sample: Callable[[Tensor], Any], read: Callable[[Any], Layers], batches: Tensor
    ) -> tuple[float, list[float]]:
        """The seconds, and then a batch's mean first-hop edges, nodes and edges."""
        taken = [self.seconds(partial(sample, seeds)) for seeds in batches]
        src, dst = self.edges()
        known = self._keys(src, dst).sort().values
        sizes = []
        for seeds in batches:
            layers = read(sample(seeds))
            self._verify(layers, seeds, known)
            sizes.append((layers.edges[-1].shape[1], len(layers.nodes), layers.edge_count))
        means = [statistics.fmean(column) for column in zip(*sizes, strict=True)]
        return statistics.median(taken[_UNTIMED:]), means

    def _verify(self, layers: Layers, seeds: Tensor, known: Tensor) -> None:
        if not torch.equal(layers.nodes[: layers.targets[-1]], seeds):
            raise AssertionError("a sample does not start with its seeds")
        keys = self._keys(*layers.nodes[torch.cat(layers.edges, 1)].long())
        if not torch.equal(known[torch.searchsorted(known[:-1], keys)], keys):
            raise AssertionError("a sampled edge is not in the graph")

    def _keys(self, src: Tensor, dst: Tensor) -> Tensor:
        return dst * self.nodes + src

    def _random(self, seed: int) -> dict[str, Any]:
        return {"generator": torch.Generator(self.device).manual_seed(seed), "device": self.device}
