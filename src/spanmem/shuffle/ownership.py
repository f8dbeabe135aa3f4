"""Which rank owns a partition, and how partitions are grouped when there are very many."""

import math
from dataclasses import dataclass

import numpy as np

from spanmem.table.kernels.partition.plan import MAX_SLOTS, PartitionRoute

MAX_PARTITIONS = 1_000_000
OWNERSHIPS = ("round_robin", "contiguous")
_FAN_OUT = 256


@dataclass(frozen=True)
class PartitionBuckets:
    """Partitions in groups of ``span`` neighbours."""

    partitions: range
    span: int

    @classmethod
    def within(cls, partitions: range) -> "PartitionBuckets":
        """For sorting one bucket further, in as few even passes as it takes."""
        count = len(partitions)
        return cls(partitions, 1 if count <= MAX_SLOTS else math.isqrt(count))

    def __len__(self) -> int:
        return -(-len(self.partitions) // self.span)

    def of(self, partition: int) -> int:
        return self.partitions.index(partition) // self.span

    def members(self, bucket: int) -> range:
        return self.partitions[bucket * self.span : (bucket + 1) * self.span]

    def route(self, total: int) -> PartitionRoute:
        """For rows that are all in these partitions, of ``total``."""
        return PartitionRoute(
            total, len(self), self.partitions.start, self.partitions.step * self.span
        )


class PartitionOwnership:
    """A batch is cut into at most 256 buckets, or one a rank if there are more ranks than that.

    More pieces would be too small to send, spill and keep track of well. So beyond that number a
    bucket holds several partitions, and its owner sorts it further when they are extracted.
    ``cuts[r:r + 2]`` are the slots of `route` that go to rank r.
    """

    def __init__(self, partitions: int, ranks: int, kind: str) -> None:
        self._partitions, self._ranks, self._round_robin = partitions, ranks, kind == OWNERSHIPS[0]
        firsts = [-(-rank * partitions // ranks) for rank in range(ranks + 1)]
        owned = [
            range(rank, partitions, ranks) if self._round_robin else range(*firsts[rank : rank + 2])
            for rank in range(ranks)
        ]
        most = -(-partitions // ranks)
        span = 1 if partitions <= _FAN_OUT else -(-most // max(_FAN_OUT // ranks, 1))
        self.buckets = [PartitionBuckets(own, span) for own in owned]
        self.cuts: list[int] = np.cumsum([0, *map(len, self.buckets)]).tolist()
        if ranks == 1:
            self.route = self.buckets[0].route(partitions)
            return
        lookup = np.empty(partitions, np.uint16)
        for own, first in zip(owned, self.cuts, strict=False):
            lookup[own.start : own.stop : own.step] = first + np.arange(len(own)) // span
        self.route = PartitionRoute(partitions, self.cuts[-1], lookup=lookup)

    def owner(self, partition: int) -> int:
        if self._round_robin:
            return partition % self._ranks
        return partition * self._ranks // self._partitions
