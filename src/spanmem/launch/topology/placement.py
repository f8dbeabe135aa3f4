"""Which card and how much memory each rank on this host gets."""

from collections import Counter
from dataclasses import dataclass

from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.memory.budgets import Budgets
from spanmem.memory.pools.spill_folder import check_spill_dir


@dataclass(frozen=True)
class RankPlacement:
    """``cards`` are all that are visible, rotated so that the rank's own is first."""

    rank: int
    cards: tuple[DeviceInfo, ...]
    budgets: Budgets


def place_ranks(settings: Settings, size: int | None) -> list[RankPlacement]:
    """Ranks take the cards in turn; by default there is a rank a card, or one on a CPU.

    Raises for whatever in the settings cannot work, before any process has started.
    """
    cards = choose_devices(settings.device)
    size = size or len(cards) or 1
    turns = [rank % (len(cards) or 1) for rank in range(size)]
    budgets = {
        turn: Budgets.choose(settings, cards[turn] if cards else None, sharers, size)
        for turn, sharers in Counter(turns).items()
    }
    check_spill_dir(settings.spill_dir)
    Tls.of(settings)
    return [
        RankPlacement(rank, (*cards[turn:], *cards[:turn]), budgets[turn])
        for rank, turn in enumerate(turns)
    ]
