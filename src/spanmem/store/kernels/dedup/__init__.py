"""Finds the equal ids in a call with a hash table, and groups the distinct ones by their owner.

Of the items that have one id, one is the *representative*. Start with `DedupedIds`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.scalars import upload_words
from spanmem.store.kernels.rows import download_array
from spanmem.store.kernels.scratch import ScratchSpace

ANY_KEY = -1
"""The ``id_limit`` under which no id is absent, not even a negative one."""
NOT_NEGATIVE = (1 << 63) - 1
"""The ``id_limit`` under which only negative ids are absent."""

KERNELS = KernelModule(__file__)


@dataclass(frozen=True)
class OwnerMap:
    """Says which rank each id is sent to."""

    ranks: int
    first_ids: Sequence[int] = ()
    """The first id of each rank's shard. If this is empty, ids are hashed over the ranks."""
    destinations: Sequence[int] = ()
    """The rank that is asked for each shard: its owner, or one that relays the request."""


class OwnerTable(NamedTuple):
    """An `OwnerMap` as kernels take it, with addresses in place of its lists."""

    first_ids: int
    destinations: int
    ranks: int


@dataclass(frozen=True)
class IdsByRank:
    """The distinct ids of a call, grouped by the rank that they are sent to."""

    starts: list[int]
    """The position of each rank's first id, and then the number of distinct ids."""
    ids: int
    """The address of the distinct ids."""
    representatives: int
    """The address of the item that represents each distinct id."""
    inverse: int
    """The address of each item's position among the distinct ids, or -1 if its id is absent."""


class DedupedIds:
    """The ids of a call, each with its representative. Making one does not wait for the GPU.

    An id is absent unless it is from 0 to below ``id_limit``. With ``keep_last``, the last of the
    equal items represents them. Otherwise any one may.
    """

    def __init__(
        self,
        scratch: ScratchSpace,
        count: int,
        ids: int,
        id_limit: int = NOT_NEGATIVE,
        *,
        keep_last: bool = False,
    ) -> None:
        self._scratch = scratch
        self.count = count
        self.ids = ids

        # One allocation holds the hash table, each representative's last item, and the result.
        capacity = 2 * count
        table_bytes = 4 * capacity
        zeroed_bytes = table_bytes + 4 * count if keep_last else table_bytes
        slots = scratch.take_zeros(zeroed_bytes, uncleared=4 * count)
        last_items = slots + table_bytes if keep_last else 0
        self.representatives = slots + zeroed_bytes
        """The address of an int32 for each item: its representative, or -1 for an absent id."""

        outputs = self.representatives, last_items
        KERNELS.run(
            scratch, "find_representatives", count, ids, id_limit, slots, capacity, *outputs
        )
        if keep_last:
            KERNELS.run(scratch, "prefer_last", count, *outputs)

    def mask_duplicates(self, values: int = 0) -> int:
        """Return a copy of the ids, or of int64 ``values``, with -1 except at representatives."""
        scratch = self._scratch
        masked = scratch.take(8 * self.count)
        values = values or self.ids
        KERNELS.run(scratch, "mask_duplicates", self.count, self.representatives, values, masked)
        return masked

    def by_rank(self, owners: OwnerMap) -> IdsByRank:
        """Group the distinct ids by a counting sort. This waits for the GPU."""
        scratch, count, ranks = self._scratch, self.count, owners.ranks
        first_ids = 0
        if owners.first_ids:
            first_ids = upload_words(scratch, [owners.first_ids, owners.destinations])
        table = OwnerTable(first_ids=first_ids, destinations=first_ids + 8 * ranks, ranks=ranks)
        inputs = self.ids, self.representatives, table

        sizes = scratch.take_zeros(4 * ranks, uncleared=4 * count)
        positions = sizes + 4 * ranks
        KERNELS.run(scratch, "count_by_rank", count, *inputs, sizes, positions)
        host_sizes = download_array(scratch, sizes, ranks, np.int32)
        starts = [0, *accumulate(host_sizes.tolist())]

        distinct_count = starts[-1]
        inverse = scratch.take(8 * count + 16 * distinct_count)
        distinct_ids = inverse + 8 * count
        items = distinct_ids + 8 * distinct_count
        offsets = upload_words(scratch, [starts])
        outputs = inverse, distinct_ids, items
        KERNELS.run(scratch, "sort_by_rank", count, *inputs, offsets, positions, *outputs)
        return IdsByRank(starts=starts, ids=distinct_ids, representatives=items, inverse=inverse)
