"""The lane on which Linux copies between the host memory of two ranks, by ``process_vm_readv``."""

import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from spanmem.comm.lanes.pull import PullLane
from spanmem.device import libc
from spanmem.device.cpu_pool import CpuPool
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier

_MIN_BYTES_PER_CORE = 16 << 20
_token = np.frombuffer(secrets.token_bytes(16), np.uint8)


@dataclass(frozen=True)
class ReadAccessProbe:
    """Some random bytes in one process, by which another learns whether it may read that one.

    Many systems forbid that between processes that are not parent and child. Finding the bytes
    also shows that the pid means the same process to both.
    """

    pid: int
    address: int
    content: bytes

    @classmethod
    def of_this_process(cls) -> "ReadAccessProbe":
        return cls(pid=os.getpid(), address=_token.ctypes.data, content=_token.tobytes())

    def is_readable(self) -> bool:
        found = np.zeros(len(self.content), np.uint8)
        was_read = libc.read_process(self.pid, self.address, found.ctypes.data, len(found))
        return was_read and found.tobytes() == self.content


class DirectLane(PullLane):
    """The receiver reads the sender's host memory, on several cores if there is much of it.

    ``readers`` are the ranks that can read this process, and ``pids`` has those that it can read.
    """

    name = "direct"
    tier = Tier.HOST

    def __init__(self, readers: Collection[int], pids: Mapping[int, int], cores: CpuPool) -> None:
        super().__init__(readers)
        self._pids = pids
        self._cores = cores

    def locate(self, block: MemoryBlock) -> int:
        return block.address

    def copy_from_peer(self, peer: int, location: int, target: MemoryBlock) -> bool:
        nbytes = target.nbytes
        part_bytes = max(-(-nbytes // self._cores.count), _MIN_BYTES_PER_CORE)
        successes = []

        def read_part(offset: int) -> None:
            length = min(part_bytes, nbytes - offset)
            pid = self._pids[peer]
            successes.append(
                libc.read_process(pid, location + offset, target.address + offset, length)
            )

        tasks = [partial(read_part, offset) for offset in range(0, nbytes, part_bytes)]
        self._cores.run(tasks, nbytes if len(tasks) > 1 else 0)
        return all(successes)

    def close(self) -> None:
        """Do nothing, since this lane holds no resources."""
