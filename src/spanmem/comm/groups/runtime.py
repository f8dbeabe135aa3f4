"""Puts a rank's communicator, lanes, transfers and progress engine together."""

import contextlib

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.groups.lane_selection import RankCapabilities, open_lanes
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.comm.groups.progress import ProgressEngine
from spanmem.comm.lanes.protocol import Lane
from spanmem.comm.transfers.eager_queue import EagerQueue
from spanmem.comm.transfers.manager import TransferManager
from spanmem.comm.transfers.receive_queue import ReceiveQueue
from spanmem.comm.transports.descriptors import DescriptorServer
from spanmem.config import Settings
from spanmem.runtime.runtime import Runtime


class CommRuntime:
    """Everything by which one rank communicates. The contexts that are split from one share it."""

    def __init__(
        self, comm: Communicator, world: ProcessGroup, runtime: Runtime, lanes: list[Lane]
    ) -> None:
        comm.recorder = runtime.recorder
        self.comm = comm
        self.world = world
        """The process group of all the job's ranks."""
        self.transfers = TransferManager(comm, runtime, lanes)
        self.receive_queue = ReceiveQueue(comm, self.transfers)
        self.progress = ProgressEngine(comm, runtime)
        self.descriptors: DescriptorServer | None = None
        self.remote_ranks: set[int] = set()
        """The ranks on other hosts."""

    @classmethod
    def single_rank(cls, runtime: Runtime) -> "CommRuntime":
        """Return the runtime of a job of one rank, which has no transport and no threads."""
        comm = Communicator(rank=0, size=1, transport=None)
        world = ProcessGroup(comm, EagerQueue(comm), range(1))
        return cls(comm, world, runtime, lanes=[])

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
        """Take over and start a communicator, and open the lanes. All ranks call this."""
        world = ProcessGroup(comm, EagerQueue(comm), range(comm.size))
        with contextlib.ExitStack() as undo:
            undo.callback(comm.close)
            comm.start()
            try:
                timeout = settings.heartbeat_timeout
                descriptors = DescriptorServer(comm.rank, comm.size, secret, timeout)
                undo.callback(descriptors.close)

                own = RankCapabilities.of_this_rank(runtime, settings, one_host=one_host)
                capabilities = world.all_gather_small("init()", own)
                lanes = open_lanes(world, runtime, settings, descriptors, capabilities)

                self = cls(comm, world, runtime, lanes)
                undo.callback(self.close)
                self.descriptors = descriptors
                self.remote_ranks = {
                    peer for peer in comm.peers if capabilities[peer].host != own.host
                }
                # This is a barrier, so that nobody sends before all can receive.
                world.all_gather_small("init()", None)
            except BaseException as error:
                comm.fail(error)
                raise
            undo.pop_all()
        return self

    def close(self) -> None:
        self.comm.close()
        if self.comm.forked:  # the lanes are the parent's
            return
        self.transfers.close()
        self.receive_queue.close()
        if self.descriptors:
            self.descriptors.close()
