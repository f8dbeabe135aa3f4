"""Puts a rank's transport and lanes together."""

from dataclasses import dataclass

from spanmem.comm.communicator import Communicator
from spanmem.comm.courier import Courier
from spanmem.comm.descriptors import Descriptors
from spanmem.comm.lane import Lane
from spanmem.comm.local import Endpoint
from spanmem.comm.mapped import MappedLane
from spanmem.comm.ring import RingLane
from spanmem.comm.sockets import SocketTransport
from spanmem.config import Settings
from spanmem.memory.manager import Manager


@dataclass(frozen=True)
class Group:
    """A rank's ties to the others."""

    comm: Communicator
    courier: Courier
    descriptors: Descriptors | None = None

    @classmethod
    def alone(cls, memory: Manager) -> "Group":
        comm = Communicator(0, 1, None)
        return cls(comm, Courier(comm, memory, []))

    @classmethod
    def on_this_host(
        cls, memory: Manager, settings: Settings, rank: int, size: int, secret: bytes
    ) -> "Group":
        """All ranks call this, and it returns once they have all joined."""
        if size == 1:
            return cls.alone(memory)
        endpoint = Endpoint(rank, size, secret, settings.heartbeat_timeout)
        descriptors = Descriptors(endpoint)
        try:
            transport = SocketTransport(endpoint.connect_all(), settings.heartbeat_timeout)
        except BaseException:
            descriptors.close()
            raise
        lanes: list[Lane] = [RingLane(memory, descriptors)]
        if memory.gpu and settings.map_device_memory:
            lanes.insert(0, MappedLane(memory, memory.gpu, descriptors))
        comm = Communicator(rank, size, transport)
        group = cls(comm, Courier(comm, memory, lanes), descriptors)
        comm.start()
        try:
            comm.exchange(f"init(with {' and '.join(type(x).__name__ for x in lanes)})", None)
        except BaseException:
            group.close()
            raise
        return group

    def close(self) -> None:
        self.comm.close()
        self.courier.close()
        if self.descriptors:
            self.descriptors.close()
