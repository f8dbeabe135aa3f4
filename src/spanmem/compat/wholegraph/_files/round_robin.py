"""Rows that are dealt to the ranks in turn, a block at a time."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class RoundRobin:
    block: int
    ranks: int

    def count(self, rows: int, rank: int = 0) -> int:
        """How many of the first ``rows`` ids a rank gets. None gets more than the first."""
        rounds, rest = divmod(rows, self.block * self.ranks)
        return rounds * self.block + min(max(rest - rank * self.block, 0), self.block)

    def ids(self, rank: int, places: Any) -> Any:
        """Those that lie at these places in a rank's shard."""
        return (places // self.block * self.ranks + rank) * self.block + places % self.block

    def rows(self, ids: torch.Tensor, length: int) -> torch.Tensor:
        """Where ``ids`` lie in a tensor with equal shards. Those with no row stay outside it."""
        ids, share = ids.long(), length // self.ranks
        blocks = ids // self.block
        places = blocks // self.ranks * self.block + ids % self.block
        rows = torch.where(places < share, blocks % self.ranks * share + places, ids.clamp(length))
        return torch.where(ids < 0, ids, rows)
