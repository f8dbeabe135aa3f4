"""A loader's random seeds, and the sampler that torch's tools see on several ranks."""

from collections.abc import Sized
from typing import NoReturn

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from spanmem.config import whole_number
from spanmem.context import Context


class EpochSeeds:
    """Counts a loader's epochs, and gives the random seed of each."""

    def __init__(self, seed: int | None, generator: torch.Generator | None) -> None:
        self._seed = seed
        self._generator = generator
        self._epochs_begun = 0
        self._calls_in_epoch = 0

    def resume_at(self, epoch: int) -> None:
        self._epochs_begun = whole_number("epoch", epoch, 0)
        self._calls_in_epoch = 0

    def begin(self) -> int:
        """Return the seed of a new epoch."""
        self._epochs_begun += 1
        self._calls_in_epoch = 0
        return self._seed_for(self._epochs_begun)

    def seed_for_call(self) -> int:
        """Return the seed of one batch outside the epochs."""
        self._calls_in_epoch += 1
        return self._seed_for(self._epochs_begun, self._calls_in_epoch, 1)

    def _seed_for(self, *counters: int) -> int:
        """Derive a seed from the user's and the counters, or with none draw one from torch."""
        if self._seed is not None:
            entropy = np.random.SeedSequence([int(self._seed) % (1 << 64), *counters])
            return int(entropy.generate_state(1, np.uint64)[0])
        device = self._generator.device if self._generator else "cpu"
        return int(torch.randint(1 << 62, (), generator=self._generator, device=device))


class RankSampler(DistributedSampler):  # type: ignore[misc]
    """Tells torch's tools that the loader shares its inputs among the ranks itself.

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
