"""A loader's random seeds, and the sampler that torch's tools see on several ranks."""

from collections.abc import Sized
from typing import NoReturn

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from spanmem.config import whole_number
from spanmem.context import Context


class EpochSeeds:
    """Counts a loader's epochs, and gives the seed of each."""

    def __init__(self, seed: int | None, generator: torch.Generator | None) -> None:
        self._seed, self._generator = seed, generator
        self._begun = self._calls = 0

    def resume_at(self, epoch: int) -> None:
        self._begun, self._calls = whole_number("epoch", epoch, 0), 0

    def begin(self) -> int:
        """Return the seed of a new epoch."""
        self._begun, self._calls = self._begun + 1, 0
        return self._seed_for(self._begun)

    def seed_for_call(self) -> int:
        """Return the seed of one batch outside the epochs."""
        self._calls += 1
        return self._seed_for(self._begun, self._calls, 1)

    def _seed_for(self, *counters: int) -> int:
        if self._seed is not None:
            entropy = np.random.SeedSequence([int(self._seed) % (1 << 64), *counters])
            return int(entropy.generate_state(1, np.uint64)[0])
        device = self._generator.device if self._generator else "cpu"
        return int(torch.randint(1 << 62, (), generator=self._generator, device=device))


class RankSampler(DistributedSampler):  # type: ignore[misc]
    """Stands for the loader's own dealing of its inputs among the ranks.

    Lightning leaves a loader with a `DistributedSampler` as it is. A tool that would make another
    `DataLoader` from this one's parts gets an error, since it would share the inputs out again.
    """

    def __init__(
        self, inputs: Sized, ctx: Context, epochs: EpochSeeds, *, replicated: bool
    ) -> None:
        super().__init__(inputs, ctx.size, ctx.rank)
        self._epochs = epochs
        if not replicated:
            self.num_samples = len(inputs)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._epochs.resume_at(epoch)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "on several ranks, spanmem's loader shares its inputs out itself, so its sampler "
            "cannot be used apart from it; iterate over the loader, and read batch.input_id"
        )
