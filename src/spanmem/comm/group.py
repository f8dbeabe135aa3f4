"""Puts a rank's transport and lanes together."""

import contextlib
from dataclasses import dataclass

from spanmem.comm import hosts
from spanmem.comm.communicator import Communicator
from spanmem.comm.courier import Courier
from spanmem.comm.descriptors import Descriptors
from spanmem.comm.direct import DirectLane, Sample
from spanmem.comm.inbox import Inbox
from spanmem.comm.lane import Lane
from spanmem.comm.mail import Mail
from spanmem.comm.mapped import MappedLane, can_map
from spanmem.comm.nccl import NcclLane
from spanmem.comm.network import NetworkLane, cell_bytes_for
from spanmem.comm.progress import Progress
from spanmem.comm.ring import RingLane
from spanmem.comm.team import Team
from spanmem.comm.transport import Transport
from spanmem.config import Settings
from spanmem.device import nccl
from spanmem.memory.manager import Manager


@dataclass(frozen=True)
class _Abilities:
    """``card`` is equal for two ranks that NCCL would refuse to join, and None without NCCL."""

    host: str
    mapped: bool
    sample: Sample | None
    ring: bool
    card: tuple[str, ...] | None
    cell_bytes: int

    def shares_a_ring(self, other: "_Abilities") -> bool:
        return self.host == other.host and self.ring and other.ring


class Group:
    """A rank's ties to the others."""

    def __init__(self, comm: Communicator, world: Team, memory: Manager, lanes: list[Lane]) -> None:
        self.comm, self.world = comm, world
        comm.recorder = memory.recorder
        self.courier = Courier(comm, memory, lanes)
        self.inbox = Inbox(comm, self.courier)
        self.progress = Progress(comm, memory)
        self.descriptors: Descriptors | None = None
        self.far: set[int] = set()
        """The ranks on other hosts."""

    @classmethod
    def alone(cls, memory: Manager) -> "Group":
        comm = Communicator(0, 1, None)
        return cls(comm, Team(comm, Mail(comm), range(1)), memory, [])

    @classmethod
    def over(
        cls,
        comm: Communicator,
        memory: Manager,
        settings: Settings,
        secret: bytes,
        *,
        one_host: bool,
    ) -> "Group":
        """Takes over a communicator that has not started. All ranks call this together."""
        assert comm.transport is not None
        world = Team(comm, Mail(comm), range(comm.size))
        with contextlib.ExitStack() as undo:
            undo.callback(comm.close)
            comm.start()
            try:
                descriptors = Descriptors(comm.rank, comm.size, secret, settings.heartbeat_timeout)
                undo.callback(descriptors.close)
                abilities = world.exchange("init()", _abilities(memory, settings, one_host))
                lanes = _lanes(world, comm.transport, memory, settings, descriptors, abilities)
                group = cls(comm, world, memory, lanes)
                group.descriptors = descriptors
                group.far = {
                    p for p in comm.peers if abilities[p].host != abilities[comm.rank].host
                }
                undo.callback(group.close)
                world.exchange("init()", None)  # so that nobody sends before all can receive
            except BaseException as error:
                comm.fail(error)
                raise
            undo.pop_all()
        return group

    def close(self) -> None:
        self.comm.close()
        if self.comm.forked:  # the lanes are the parent's
            return
        self.courier.close()
        self.inbox.close()
        if self.descriptors:
            self.descriptors.close()


def _abilities(memory: Manager, settings: Settings, one_host: bool) -> _Abilities:
    allowed, card = settings.lanes, None
    wants_nccl = "nccl" in allowed and not (one_host and "ring" in allowed)
    if memory.gpu and wants_nccl and nccl.version():
        card = hosts.boot_id(), nccl.host_name(), memory.gpu.card.uuid
    mapped = "mapped" in allowed and settings.map_device_memory and can_map(memory)
    sample = Sample.of_this_process() if "direct" in allowed else None
    ring = "ring" in allowed
    return _Abilities(hosts.host_id(), mapped, sample, ring, card, cell_bytes_for(memory))


def _lanes(
    world: Team,
    transport: Transport,
    memory: Manager,
    settings: Settings,
    descriptors: Descriptors,
    abilities: list[_Abilities],
) -> list[Lane]:
    """From the fastest to the slowest, and only those that some pair of ours may take. All ranks
    call this together.
    """
    comm = world.comm
    ours, lanes = abilities[comm.rank], list[Lane]()
    near = [peer for peer in comm.peers if abilities[peer].host == ours.host]
    if memory.gpu and ours.mapped and (peers := [p for p in near if abilities[p].mapped]):
        lanes.append(MappedLane(memory, memory.gpu, descriptors, peers))
    samples = {peer: abilities[peer].sample for peer in near if ours.sample}
    pids = {peer: sample.pid for peer, sample in samples.items() if sample and sample.is_readable()}
    readers = [
        rank for rank, read in enumerate(world.exchange("init()", pids)) if comm.rank in read
    ]
    if readers or pids:
        lanes.append(DirectLane(readers, pids, memory.cores))
    if peers := [peer for peer in near if ours.shares_a_ring(abilities[peer])]:
        lanes.append(RingLane(memory, descriptors, peers))
    if far := [peer for peer in comm.peers if not ours.shares_a_ring(abilities[peer])]:
        firsts = {each.card: rank for rank, each in reversed(list(enumerate(abilities)))}
        members = sorted(rank for card, rank in firsts.items() if card)
        if memory.gpu and comm.rank in members and (peers := list({*far} & {*members})):
            lanes.append(NcclLane(comm, memory.gpu, settings, members, peers))
        lanes.append(NetworkLane(memory, transport, min(each.cell_bytes for each in abilities)))
    return lanes
