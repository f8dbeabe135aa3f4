"""Chooses the GPU and the budgets of each rank that is about to start on this host."""

from collections import Counter
from dataclasses import dataclass

from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.memory.budgets import Budgets
from spanmem.memory.pools.spill_folder import check_spill_dir


@dataclass(frozen=True)
class RankPlacement:
    """The GPUs and the budgets of one rank."""

    rank: int
    devices: tuple[DeviceInfo, ...]
    """All the visible GPUs, rotated so that the rank's own is first. Empty on a CPU."""
    budgets: Budgets


def place_ranks(settings: Settings, size: int | None) -> list[RankPlacement]:
    """Deal the GPUs to ``size`` ranks in turn. The default is a rank for each GPU, or one on a CPU.

    This raises for whatever in the settings cannot work, before any process has started.
    """
    devices = choose_devices(settings.device)
    device_count = len(devices) or 1
    size = size or device_count
    device_indices = [rank % device_count for rank in range(size)]

    budgets = {}
    for index, ranks_on_device in Counter(device_indices).items():
        device = devices[index] if devices else None
        budgets[index] = Budgets.choose(settings, device, ranks_on_device, size)

    check_spill_dir(settings.spill_dir)
    Tls.of(settings)  # raises if the certificates cannot be loaded
    return [
        RankPlacement(rank, (*devices[index:], *devices[:index]), budgets[index])
        for rank, index in enumerate(device_indices)
    ]
