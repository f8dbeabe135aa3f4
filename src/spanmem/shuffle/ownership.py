"""Says which rank owns a partition, and how partitions are grouped when there are very many."""

import math
from dataclasses import dataclass

import numpy as np

from spanmem.table.kernels.partition.plan import MAX_SLOTS, PartitionRoute

MAX_PARTITIONS = 1_000_000
OWNERSHIPS = ("round_robin", "contiguous")
_MAX_BUCKETS = 256


@dataclass(frozen=True)
class PartitionBuckets:
    """Some partitions, in buckets of ``per_bucket`` neighbours. Its length counts the buckets."""

    partitions: range
    per_bucket: int

    @classmethod
    def within(cls, partitions: range) -> "PartitionBuckets":
        """Return finer buckets for one bucket's partitions, which one or two passes will sort."""
        count = len(partitions)
        return cls(partitions, 1 if count <= MAX_SLOTS else math.isqrt(count))

    def __len__(self) -> int:
        return _divide_up(len(self.partitions), self.per_bucket)

    def bucket_of(self, partition: int) -> int:
        return self.partitions.index(partition) // self.per_bucket

    def partitions_in(self, bucket: int) -> range:
        return self.partitions[bucket * self.per_bucket : (bucket + 1) * self.per_bucket]

    def route(self, total_partitions: int) -> PartitionRoute:
        """Return the route to these buckets, for rows that all belong in one of them."""
        return PartitionRoute(
            partitions=total_partitions,
            slots=len(self),
            first=self.partitions.start,
            step=self.partitions.step * self.per_bucket,
        )


class PartitionOwnership:
    """Assigns a shuffle's partitions to ranks, and groups each rank's into buckets.

    A batch is cut into at most 256 buckets, or one for each rank if there are more ranks than that.
    More pieces would be too small to send, spill and keep track of well. So beyond that number a
    bucket holds several partitions, and its owner sorts it further when they are extracted.
    """

    def __init__(self, partitions: int, ranks: int, kind: str) -> None:
        self._partitions = partitions
        self._ranks = ranks
        self._is_round_robin = kind == "round_robin"

        per_bucket = 1
        if partitions > _MAX_BUCKETS:
            buckets_per_rank = max(_MAX_BUCKETS // ranks, 1)
            per_bucket = _divide_up(_divide_up(partitions, ranks), buckets_per_rank)
        self.buckets = [PartitionBuckets(self._owned_by(rank), per_bucket) for rank in range(ranks)]
        """Each rank's buckets."""
        self.cuts: list[int] = np.cumsum([0, *map(len, self.buckets)]).tolist()
        """The slots of `route` that go to rank r are ``cuts[r:r + 2]``."""
        self.route = self._route_to_all_buckets()
        """The route for an inserted batch, with a slot for each bucket of each rank."""

    def owner(self, partition: int) -> int:
        if self._is_round_robin:
            return partition % self._ranks
        return partition * self._ranks // self._partitions

    def _owned_by(self, rank: int) -> range:
        if self._is_round_robin:
            return range(rank, self._partitions, self._ranks)
        first = _divide_up(rank * self._partitions, self._ranks)
        return range(first, _divide_up((rank + 1) * self._partitions, self._ranks))

    def _route_to_all_buckets(self) -> PartitionRoute:
        if self._ranks == 1:
            return self.buckets[0].route(self._partitions)
        slot_of_partition = np.empty(self._partitions, np.uint16)
        for buckets, first_slot in zip(self.buckets, self.cuts[:-1], strict=True):
            owned = buckets.partitions
            slots = first_slot + np.arange(len(owned)) // buckets.per_bucket
            slot_of_partition[owned.start : owned.stop : owned.step] = slots
        return PartitionRoute(self._partitions, slots=self.cuts[-1], lookup=slot_of_partition)


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
