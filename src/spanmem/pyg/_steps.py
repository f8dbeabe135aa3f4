"""Which inputs a rank takes at each step of an epoch."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from spanmem.device.arrays import Array


@dataclass(frozen=True)
class Steps:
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

    @property
    def _dealt(self) -> int:
        """The first inputs are dealt again only if there are too few for one in every batch."""
        return max(self.count, len(self) * self.ranks)

    def order(self, seed: int) -> Array:
        """The places of this rank's inputs, for an epoch's ``seed``, which all ranks share."""
        every = np.arange(self.count)
        if self.shuffle:
            np.random.default_rng(seed).shuffle(every)
        return every[np.arange(self.rank, self._dealt, self.ranks) % max(self.count, 1)]

    def parts(self) -> list[slice]:
        """Of `order`. A last batch that would be empty takes an input from the one before."""
        own = len(range(self.rank, self._dealt, self.ranks))
        cuts = [min(step * self.batch_size, own) for step in range(len(self) + 1)]
        if len(cuts) > 2 and cuts[-2] == cuts[-1]:
            cuts[-2] -= 1
        return [slice(*ends) for ends in pairwise(cuts)]

    def seeds(self, seed: int) -> list[int]:
        """For the draws of each step, which differ by rank."""
        rng = np.random.default_rng([seed, self.rank + 1])
        return rng.integers(1 << 63, size=len(self)).tolist()  # type: ignore[no-any-return]
