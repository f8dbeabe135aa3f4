"""Schedules, which say what inputs a rank takes at each step of an epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from spanmem.device.arrays import Array
from spanmem.pyg._conversion.tensors import as_input_indices


class BatchSchedule(Protocol):
    """A way to cut the inputs into batches. Its length is the same on every rank."""

    def __len__(self) -> int: ...

    def plan_epoch(self, seed: int) -> tuple[Array, list[slice]]:
        """Return the indices of this rank's inputs in an epoch's order, and each step's slice."""


@dataclass(frozen=True)
class ReplicatedSchedule:
    """The schedule of ``count`` inputs that every rank has.

    Rank r takes every ``ranks``-th of them, starting with the r-th.
    """

    count: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    rank: int
    ranks: int

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.batch_size * self.ranks)
        return whole + 1 if rest and not self.drop_last else whole

    def plan_epoch(self, seed: int) -> tuple[Array, list[slice]]:
        """Plan an epoch from a ``seed`` that is the same on all ranks."""
        # The first inputs are used again only if there are too few for one in every batch.
        padded_count = max(self.count, len(self) * self.ranks)
        global_order = _input_order(self.count, self.shuffle, seed)
        own_positions = np.arange(self.rank, padded_count, self.ranks) % max(self.count, 1)
        order = global_order[own_positions]
        bounds = [min(step * self.batch_size, len(order)) for step in range(len(self) + 1)]
        # A last batch that would be empty takes an input from the one before.
        if len(bounds) > 2 and bounds[-2] == bounds[-1]:
            bounds[-2] -= 1
        return order, _slices_between(bounds)


@dataclass(frozen=True)
class ShardedSchedule:
    """The schedule of ranks that each have their own inputs: rank r has ``counts[r]``."""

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

    def plan_epoch(self, seed: int) -> tuple[Array, list[slice]]:
        """Plan full batches, or even ones if this share could not reach the last step so."""
        own = self.counts[self.rank]
        steps = len(self)
        if own > (steps - 1) * self.batch_size:
            bounds = [min(step * self.batch_size, own) for step in range(steps + 1)]
        else:
            bounds = [-(-step * own // steps) for step in range(steps + 1)]
        return _input_order(own, self.shuffle, [seed, self.rank, 1]), _slices_between(bounds)


@dataclass(frozen=True)
class BatchSamplerSchedule:
    """The schedule of a lone rank, among whose inputs one of torch's batch samplers chooses."""

    count: int
    batch_sampler: Any

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def plan_epoch(self, seed: int) -> tuple[Array, list[slice]]:
        """Run the sampler, which has its own random numbers and so ignores ``seed``."""
        batches = [
            as_input_indices(batch, "the sampler's indices", self.count)
            for batch in self.batch_sampler
        ]
        bounds = list(accumulate(map(len, batches), initial=0))
        return np.concatenate([np.arange(0), *batches]), _slices_between(bounds)


def step_seeds(seed: int, rank: int, steps: int) -> list[int]:
    """Return the random seed of each step. They differ by rank."""
    rng = np.random.default_rng([seed, rank + 1])
    return rng.integers(1 << 63, size=steps).tolist()  # type: ignore[no-any-return]


def _input_order(count: int, shuffle: bool, seed: int | list[int]) -> Array:
    indices = np.arange(count)
    if shuffle:
        np.random.default_rng(seed).shuffle(indices)
    return indices


def _slices_between(bounds: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(bounds)]
