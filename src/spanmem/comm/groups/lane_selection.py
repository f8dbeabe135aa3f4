"""Chooses a rank's lanes, from what it and each of the other ranks is able to do."""

from dataclasses import dataclass

from spanmem.comm import hosts
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.comm.lanes import nccl_library
from spanmem.comm.lanes.direct import DirectLane, ReadAccessProbe
from spanmem.comm.lanes.mapped import MappedLane, can_map
from spanmem.comm.lanes.nccl import NcclLane
from spanmem.comm.lanes.network import NetworkLane, max_staging_bytes
from spanmem.comm.lanes.protocol import Lane
from spanmem.comm.lanes.ring import RingLane
from spanmem.comm.transports.descriptors import DescriptorServer
from spanmem.config import Settings
from spanmem.runtime.runtime import Runtime


@dataclass(frozen=True)
class RankCapabilities:
    """The lanes that one rank is able, and allowed by its settings, to use."""

    host: str
    can_map: bool
    direct_probe: ReadAccessProbe | None
    has_ring: bool
    nccl_device: tuple[str, ...] | None
    """Names its GPU, or is None without NCCL. NCCL refuses two ranks for which this is equal."""
    max_staging_bytes: int

    @classmethod
    def of_this_rank(
        cls, runtime: Runtime, settings: Settings, *, one_host: bool
    ) -> "RankCapabilities":
        allowed = settings.lanes
        nccl_device = None
        needs_nccl = "nccl" in allowed and not (one_host and "ring" in allowed)
        if runtime.gpu and needs_nccl and nccl_library.version():
            nccl_device = hosts.boot_id(), nccl_library.host_name(), runtime.gpu.info.uuid
        return cls(
            host=hosts.host_id(),
            can_map="mapped" in allowed and settings.map_device_memory and can_map(runtime),
            direct_probe=ReadAccessProbe.of_this_process() if "direct" in allowed else None,
            has_ring="ring" in allowed,
            nccl_device=nccl_device,
            max_staging_bytes=max_staging_bytes(runtime),
        )


def open_lanes(
    world: ProcessGroup,
    runtime: Runtime,
    settings: Settings,
    descriptors: DescriptorServer,
    capabilities: list[RankCapabilities],
) -> list[Lane]:
    """Open the lanes that reach some peer, from the fastest to the slowest. All ranks call this."""
    comm = world.comm
    assert comm.transport is not None
    own = capabilities[comm.rank]
    on_this_host = [peer for peer in comm.peers if capabilities[peer].host == own.host]
    lanes: list[Lane] = []

    mapped_peers = [peer for peer in on_this_host if capabilities[peer].can_map]
    if runtime.gpu and own.can_map and mapped_peers:
        lanes.append(MappedLane(runtime, runtime.gpu, descriptors, mapped_peers))

    readable_pids = _readable_pids(capabilities, on_this_host) if own.direct_probe else {}
    readable_by_rank = world.all_gather_small("init()", readable_pids)
    readers = [rank for rank, readable in enumerate(readable_by_rank) if comm.rank in readable]
    if readers or readable_pids:
        lanes.append(DirectLane(readers, readable_pids, runtime.cores))

    ring_peers = {peer for peer in on_this_host if own.has_ring and capabilities[peer].has_ring}
    if ring_peers:
        lanes.append(RingLane(runtime, descriptors, ring_peers))

    # The ring carries anything, so the other lanes are only for the peers that it does not reach.
    other_peers = set(comm.peers) - ring_peers
    if other_peers:
        nccl_members = _nccl_members(capabilities)
        nccl_peers = other_peers.intersection(nccl_members)
        if runtime.gpu and comm.rank in nccl_members and nccl_peers:
            lanes.append(NcclLane(comm, runtime.gpu, settings, nccl_members, nccl_peers))
        staging_bytes = min(each.max_staging_bytes for each in capabilities)
        lanes.append(NetworkLane(runtime, comm.transport, staging_bytes))
    return lanes


def _readable_pids(capabilities: list[RankCapabilities], peers: list[int]) -> dict[int, int]:
    """Return the process id of each of these peers whose memory this process can read."""
    pids = {}
    for peer in peers:
        probe = capabilities[peer].direct_probe
        if probe and probe.is_readable():
            pids[peer] = probe.pid
    return pids


def _nccl_members(capabilities: list[RankCapabilities]) -> list[int]:
    """Return the first rank on each GPU, in order, of those that have NCCL."""
    first_ranks: dict[tuple[str, ...], int] = {}
    for rank, each in enumerate(capabilities):
        if each.nccl_device:
            first_ranks.setdefault(each.nccl_device, rank)
    return list(first_ranks.values())
