"""How a table's rows are divided by the hash of their keys, in files or between plan nodes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Partitioning:
    """Each row is in the partition that the current hash function gives its ``keys``.

    In a folder, file p is partition p. In a plan, each rank owns consecutive partitions.
    """

    keys: tuple[str, ...]
    partitions: int

    def __str__(self) -> str:
        return f"partitioned on {', '.join(self.keys)} into {self.partitions:,}"
