"""WholeGraph's ``round_robin_size``, by which the ranks take blocks of ids in turn."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class RoundRobin:
    """Maps ids to rows when rank r holds every ``ranks``-th block of ids, from the r-th on."""

    block_size: int
    ranks: int

    def shard_length(self, ids: int, rank: int = 0) -> int:
        """Return how many of the first ``ids`` ids a rank holds. No rank holds more than rank 0."""
        rounds, rest = divmod(ids, self.block_size * self.ranks)
        in_last_round = min(max(rest - rank * self.block_size, 0), self.block_size)
        return rounds * self.block_size + in_last_round

    def ids_at(self, rank: int, positions: Any) -> Any:
        """Return the ids that lie at these positions in a rank's shard."""
        blocks = positions // self.block_size * self.ranks + rank
        return blocks * self.block_size + positions % self.block_size

    def rows_of(self, ids: torch.Tensor, length: int) -> torch.Tensor:
        """Return the ids' rows in a tensor with equal shards. Ids with no row stay out of range."""
        ids = ids.long()
        shard_length = length // self.ranks
        blocks = ids // self.block_size
        positions = blocks // self.ranks * self.block_size + ids % self.block_size
        rows = blocks % self.ranks * shard_length + positions
        rows = torch.where(positions < shard_length, rows, ids.clamp(min=length))
        return torch.where(ids < 0, ids, rows)
