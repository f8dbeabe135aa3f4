"""Puts a rank's transport and lanes together."""

import contextlib
from dataclasses import dataclass

from spanmem.comm import hosts
from spanmem.comm.control.communicator import Communicator
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.comm.groups.progress import ProgressEngine
from spanmem.comm.lanes import nccl_library
from spanmem.comm.lanes.direct import DirectLane, ReadAccessProbe
from spanmem.comm.lanes.mapped import MappedLane, can_map
from spanmem.comm.lanes.nccl import NcclLane
from spanmem.comm.lanes.network import NetworkLane, cell_bytes_for
from spanmem.comm.lanes.protocol import Lane
from spanmem.comm.lanes.ring import RingLane
from spanmem.comm.transfers.eager_queue import EagerQueue
from spanmem.comm.transfers.manager import TransferManager
from spanmem.comm.transfers.receive_queue import ReceiveQueue
from spanmem.comm.transports.descriptors import DescriptorServer
from spanmem.comm.transports.protocol import Transport
from spanmem.config import Settings
from spanmem.runtime.runtime import Runtime


@dataclass(frozen=True)
class _Abilities:
    """``card`` is equal for two ranks that NCCL would refuse to join, and None without NCCL."""

    host: str
    mapped: bool
    sample: ReadAccessProbe | None
    ring: bool
    card: tuple[str, ...] | None
    cell_bytes: int

    def shares_a_ring(self, other: "_Abilities") -> bool:
        return self.host == other.host and self.ring and other.ring


class CommRuntime:
    """A rank's ties to the others."""

    def __init__(
        self, comm: Communicator, world: ProcessGroup, runtime: Runtime, lanes: list[Lane]
    ) -> None:
        self.comm, self.world = comm, world
        comm.recorder = runtime.recorder
        self.transfers = TransferManager(comm, runtime, lanes)
        self.receive_queue = ReceiveQueue(comm, self.transfers)
        self.progress = ProgressEngine(comm, runtime)
        self.descriptors: DescriptorServer | None = None
        self.remote_ranks: set[int] = set()
        """The ranks on other hosts."""

    @classmethod
    def single_rank(cls, runtime: Runtime) -> "CommRuntime":
        comm = Communicator(0, 1, None)
        return cls(comm, ProcessGroup(comm, EagerQueue(comm), range(1)), runtime, [])

    @classmethod
    def connect(
        cls,
        comm: Communicator,
        runtime: Runtime,
        settings: Settings,
        secret: bytes,
        *,
        one_host: bool,
    ) -> "CommRuntime":
        """Takes over a communicator that has not started. All ranks call this together."""
        assert comm.transport is not None
        world = ProcessGroup(comm, EagerQueue(comm), range(comm.size))
        with contextlib.ExitStack() as undo:
            undo.callback(comm.close)
            comm.start()
            try:
                descriptors = DescriptorServer(
                    comm.rank, comm.size, secret, settings.heartbeat_timeout
                )
                undo.callback(descriptors.close)
                abilities = world.all_gather_small(
                    "init()", _abilities(runtime, settings, one_host)
                )
                lanes = _lanes(world, comm.transport, runtime, settings, descriptors, abilities)
                group = cls(comm, world, runtime, lanes)
                group.descriptors = descriptors
                group.remote_ranks = {
                    p for p in comm.peers if abilities[p].host != abilities[comm.rank].host
                }
                undo.callback(group.close)
                world.all_gather_small(
                    "init()", None
                )  # so that nobody sends before all can receive
            except BaseException as error:
                comm.fail(error)
                raise
            undo.pop_all()
        return group

    def close(self) -> None:
        self.comm.close()
        if self.comm.forked:  # the lanes are the parent's
            return
        self.transfers.close()
        self.receive_queue.close()
        if self.descriptors:
            self.descriptors.close()


def _abilities(runtime: Runtime, settings: Settings, one_host: bool) -> _Abilities:
    allowed, card = settings.lanes, None
    wants_nccl = "nccl" in allowed and not (one_host and "ring" in allowed)
    if runtime.gpu and wants_nccl and nccl_library.version():
        card = hosts.boot_id(), nccl_library.host_name(), runtime.gpu.info.uuid
    mapped = "mapped" in allowed and settings.map_device_memory and can_map(runtime)
    sample = ReadAccessProbe.of_this_process() if "direct" in allowed else None
    ring = "ring" in allowed
    return _Abilities(hosts.host_id(), mapped, sample, ring, card, cell_bytes_for(runtime))


def _lanes(
    world: ProcessGroup,
    transport: Transport,
    runtime: Runtime,
    settings: Settings,
    descriptors: DescriptorServer,
    abilities: list[_Abilities],
) -> list[Lane]:
    """From the fastest to the slowest, and only those that some pair of ours may take. All ranks
    call this together.
    """
    comm = world.comm
    ours, lanes = abilities[comm.rank], list[Lane]()
    near = [peer for peer in comm.peers if abilities[peer].host == ours.host]
    if runtime.gpu and ours.mapped and (peers := [p for p in near if abilities[p].mapped]):
        lanes.append(MappedLane(runtime, runtime.gpu, descriptors, peers))
    samples = {peer: abilities[peer].sample for peer in near if ours.sample}
    pids = {peer: sample.pid for peer, sample in samples.items() if sample and sample.is_readable()}
    readers = [
        rank
        for rank, read in enumerate(world.all_gather_small("init()", pids))
        if comm.rank in read
    ]
    if readers or pids:
        lanes.append(DirectLane(readers, pids, runtime.cores))
    if peers := [peer for peer in near if ours.shares_a_ring(abilities[peer])]:
        lanes.append(RingLane(runtime, descriptors, peers))
    if far := [peer for peer in comm.peers if not ours.shares_a_ring(abilities[peer])]:
        firsts = {each.card: rank for rank, each in reversed(list(enumerate(abilities)))}
        members = sorted(rank for card, rank in firsts.items() if card)
        if runtime.gpu and comm.rank in members and (peers := list({*far} & {*members})):
            lanes.append(NcclLane(comm, runtime.gpu, settings, members, peers))
        lanes.append(NetworkLane(runtime, transport, min(each.cell_bytes for each in abilities)))
    return lanes
