"""Works out a running rank's GPU, budgets and address from where all the ranks turn out to be."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spanmem.comm import hosts
from spanmem.config import Settings
from spanmem.device.discovery import DeviceInfo
from spanmem.memory.budgets import Budgets


@dataclass(frozen=True)
class RankDescription:
    """What a rank tells the others about itself at the rendezvous, in JSON's types."""

    host: str
    affinity_hash: int
    """Equal for ranks that may use the same CPUs."""
    visible_devices: list[str]
    """The UUIDs of the GPUs that the rank sees, in its own order."""
    address: str | None
    """An address at which other hosts are known to reach it."""
    engine_transports: list[str]
    """The names of the transports that its engine offers, such as "mpi"."""
    shared_settings: dict[str, Any]
    """The settings that must be the same on all ranks."""
    heartbeat_timeout: float
    wants_profile: bool


class JobTopology:
    """All the ranks' descriptions, as seen from one rank. Every rank reaches the same decisions."""

    def __init__(self, ranks: list[RankDescription], own_rank: int) -> None:
        self._ranks = ranks
        self._own = ranks[own_rank]
        self._device_indices = _deal_devices(ranks)

        self.device_index = self._device_indices[own_rank]
        """The position of this rank's GPU among those that it sees."""
        self.on_one_host = len({rank.host for rank in ranks}) == 1
        self.heartbeat_timeout = max(rank.heartbeat_timeout for rank in ranks)
        profiling = [number for number, rank in enumerate(ranks) if rank.wants_profile]
        self.trace_writer = profiling[0] if profiling else None
        """The rank that writes the job's trace, if any was asked for one."""

    def common_transports(self) -> list[str]:
        """Return the engine's transports that every rank can use."""
        return [
            name
            for name in self._own.engine_transports
            if all(name in rank.engine_transports for rank in self._ranks)
        ]

    def check_settings_agree(self) -> None:
        check_same_on_all_ranks([rank.shared_settings for rank in self._ranks], "all ranks")

    def budgets(self, settings: Settings, device: DeviceInfo | None) -> Budgets:
        """Return this rank's budgets, given how many ranks share its GPU, host and CPUs."""
        on_host = [rank for rank in self._ranks if rank.host == self._own.host]
        ranks_on_cpus = sum(rank.affinity_hash == self._own.affinity_hash for rank in on_host)
        ranks_on_device = 1
        if device:
            dealt = zip(self._ranks, self._device_indices, strict=True)
            uuids_in_use = [rank.visible_devices[index] for rank, index in dealt]
            ranks_on_device = uuids_in_use.count(device.uuid)
        return Budgets.choose(settings, device, ranks_on_device, len(on_host), ranks_on_cpus)

    def address(self) -> str:
        """Return the address at which this rank should listen for other hosts.

        That is the one known to work, or else one that has a route to another host, or a guess.
        """
        if self._own.address:
            return self._own.address
        for rank in self._ranks:
            if rank.address and rank.host != self._own.host:
                routed = hosts.address_towards(rank.address)
                if routed:
                    return routed
        return next(iter(hosts.addresses()), hosts.LOOPBACK)


def _deal_devices(ranks: list[RankDescription]) -> list[int]:
    """Return the position of each rank's GPU among those that it sees.

    Ranks on a host that all see the same GPUs take them in turn. Otherwise a launcher has given
    each its own, and put that first.
    """
    views_by_host: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for rank in ranks:
        views_by_host[rank.host].add(tuple(rank.visible_devices))

    ranks_so_far = Counter[str]()
    indices = []
    for rank in ranks:
        local_rank = ranks_so_far[rank.host]
        ranks_so_far[rank.host] += 1
        takes_turns = rank.visible_devices and len(views_by_host[rank.host]) == 1
        indices.append(local_rank % len(rank.visible_devices) if takes_turns else 0)
    return indices


def check_same_on_all_ranks(values: Sequence[Mapping[str, object]], who: str) -> None:
    """Raise unless every rank's named values equal rank 0's. ``who`` says who must agree."""
    for name, first in values[0].items():
        for rank, theirs in enumerate(values):
            if theirs[name] != first:
                raise ValueError(
                    f"{name} is {first!r} on rank 0 and {theirs[name]!r} on rank {rank}; "
                    f"give {who} the same"
                )
