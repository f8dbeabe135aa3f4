"""Which inputs a rank takes at each step of an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from spanmem.device.arrays import Array
from spanmem.pyg._conversion.tensors import as_places


class BatchSchedule(Protocol):
    """A way to cut the inputs into batches. Its length is the same on every rank."""

    def __len__(self) -> int: ...

    def deal(self, seed: int) -> tuple[Array, list[slice]]:
        """Return the places of this rank's inputs for an epoch, and each step's part of them."""


@dataclass(frozen=True)
class ReplicatedSchedule:
    """Rank r takes every ``ranks``-th of the ``count`` inputs, starting with the r-th."""

    count: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.batch_size * self.ranks)
        return whole + bool(rest and not self.drop_last)

    def deal(self, seed: int) -> tuple[Array, list[slice]]:
        """All ranks give the same ``seed``."""
        # The first inputs are dealt again only if there are too few for one in every batch.
        dealt = max(self.count, len(self) * self.ranks)
        every = _ordered(self.count, self.shuffle, seed)
        order = every[np.arange(self.rank, dealt, self.ranks) % max(self.count, 1)]
        cuts = [min(step * self.batch_size, len(order)) for step in range(len(self) + 1)]
        # A last batch that would be empty takes an input from the one before.
        if len(cuts) > 2 and cuts[-2] == cuts[-1]:
            cuts[-2] -= 1
        return order, _between(cuts)


@dataclass(frozen=True)
class ShardedSchedule:
    """Each rank takes its own inputs, of which rank r has ``counts[r]``."""

    counts: Sequence[int]
    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    allow_empty_batches: bool = False

    def __post_init__(self) -> None:
        least, most = min(self.counts), max(self.counts)
        if self.drop_last and most // self.batch_size > len(self) + 1:
            raise ValueError(
                f"the ranks' shares have from {least:,} to {most:,} inputs, so drop_last would "
                f"leave only {len(self) * self.batch_size:,} of each; make the shares even, or "
                "leave drop_last out"
            )
        if least < len(self) and not self.allow_empty_batches:
            raise ValueError(
                f"rank {self.counts.index(least)} has {least:,} inputs, but the largest share of "
                f"{most:,} needs {len(self):,} steps, so some batches would be empty, and a mean "
                "over one is NaN. Make the shares more even or batch_size larger, or give every "
                "rank all the inputs without replicated=False. If your loss and metrics allow "
                "for empty batches, pass allow_empty_batches=True"
            )

    def __len__(self) -> int:
        if self.drop_last:
            return min(self.counts) // self.batch_size
        return -(-max(self.counts) // self.batch_size)

    def deal(self, seed: int) -> tuple[Array, list[slice]]:
        """A share that is too small to reach the last step in full batches is spread evenly."""
        own, steps = self.counts[self.rank], len(self)
        if own > (steps - 1) * self.batch_size:
            cuts = [min(step * self.batch_size, own) for step in range(steps + 1)]
        else:
            cuts = [-(-step * own // steps) for step in range(steps + 1)]
        return _ordered(own, self.shuffle, [seed, self.rank, 1]), _between(cuts)


@dataclass(frozen=True)
class BatchSamplerSchedule:
    """One of torch's batch samplers chooses among the ``count`` inputs of a lone rank."""

    count: int
    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def deal(self, seed: int) -> tuple[Array, list[slice]]:
        """The sampler has its own random numbers, so ``seed`` is not used."""
        batches = [
            as_places(batch, "the sampler's indices", self.count) for batch in self.batch_sampler
        ]
        cuts = list(accumulate(map(len, batches), initial=0))
        return np.concatenate([np.arange(0), *batches]), _between(cuts)


def draw_seeds(seed: int, rank: int, steps: int) -> list[int]:
    """Return the seed of each step's draws, which differ by rank."""
    rng = np.random.default_rng([seed, rank + 1])
    return rng.integers(1 << 63, size=steps).tolist()  # type: ignore[no-any-return]


def _ordered(count: int, shuffle: bool, seed: int | list[int]) -> Array:
    places = np.arange(count)
    if shuffle:
        np.random.default_rng(seed).shuffle(places)
    return places


def _between(cuts: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(cuts)]
