"""Finds the ids that repeat in a call, without waiting for the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.scalars import upload_words
from spanmem.store.kernels.rows import download
from spanmem.store.kernels.scratch import ScratchSpace

ANY_KEY = -1
"""A ``length`` under which no id is absent, negative ones included."""
NOT_NEGATIVE = (1 << 63) - 1

_KERNELS = KernelModule(__file__)


@dataclass(frozen=True)
class OwnerMap:
    """Rank r has the ids from ``firsts[r]`` on, and they are sent to ``via[r]``. With no
    ``firsts``, keys are hashed over the ``count`` ranks.
    """

    count: int
    firsts: Sequence[int] = ()
    via: Sequence[int] = ()


@dataclass(frozen=True)
class IdsByRank:
    """The ``distinct`` ids, those for rank r from ``starts[r]`` on, and the ``items`` that lead
    them. ``places`` has each item's place among them, or -1.
    """

    starts: list[int]
    distinct: int
    items: int
    places: int


class DedupedIds:
    """``leaders`` has a 32-bit word for each item: the one that stands for all with its id, or -1
    if that is not below ``length``. With ``last``, the leader is the last of them.
    """

    def __init__(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        length: int = NOT_NEGATIVE,
        *,
        last: bool = False,
    ) -> None:
        self._step, self.count, self.ids = step, count, ids
        capacity = 2 * count
        zeros = 4 * capacity + 4 * count * last
        slots = step.take_zeros(zeros, 4 * count)
        lasts, self.leaders = (slots + 4 * capacity) * last, slots + zeros
        _KERNELS.run(step, "lead", count, ids, length, slots, capacity, self.leaders, lasts)
        if last:
            _KERNELS.run(step, "follow_lasts", count, self.leaders, lasts)

    def distinct(self, values: int = 0) -> int:
        """The leaders' ids or ``values``, among -1s."""
        kept = self._step.take(8 * self.count)
        _KERNELS.run(self._step, "keep_leaders", self.count, self.leaders, values or self.ids, kept)
        return kept

    def by_rank(self, owners: OwnerMap) -> IdsByRank:
        """Waits for the GPU."""
        step, count, ranks = self._step, self.count, owners.count
        firsts = upload_words(step, [owners.firsts, owners.via]) if owners.firsts else 0
        sizes = step.take_zeros(4 * ranks, 4 * count)
        common = self.ids, self.leaders, (firsts, firsts + 8 * ranks, ranks)
        _KERNELS.run(step, "count_by_rank", count, *common, sizes, numbers := sizes + 4 * ranks)
        found = arrays.view(download(step, sizes, 4 * ranks), 4 * ranks).view(np.int32)
        starts = [0, *accumulate(found.tolist())]
        places = step.take(8 * count + 16 * starts[-1])
        distinct, items = places + 8 * count, places + 8 * (count + starts[-1])
        outputs = upload_words(step, [starts]), numbers, places, distinct, items
        _KERNELS.run(step, "sort_by_rank", count, *common, *outputs)
        return IdsByRank(starts, distinct, items, places)
