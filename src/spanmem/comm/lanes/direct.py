"""The lane on which the kernel copies between the host memory of two ranks on one host."""

import os
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from spanmem.comm.lanes.pull import PullLane
from spanmem.device import libc
from spanmem.device.cpu_pool import CpuPool
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier

_LEAST_BYTES_A_CORE = 16 << 20
_token = np.frombuffer(secrets.token_bytes(16), np.uint8)


@dataclass(frozen=True)
class ReadAccessProbe:
    """Some bytes of a process's. Another that finds them there may read it, and has the right pid.

    Many systems forbid that between processes that are not parent and child.
    """

    pid: int
    address: int
    content: bytes

    @classmethod
    def of_this_process(cls) -> "ReadAccessProbe":
        return cls(os.getpid(), _token.ctypes.data, _token.tobytes())

    def is_readable(self) -> bool:
        found = np.zeros(len(self.content), np.uint8)
        whole = libc.read_process(self.pid, self.address, found.ctypes.data, len(found))
        return whole and found.tobytes() == self.content


class DirectLane(PullLane):
    """``readers`` can read this process, and it can read those in ``pids``."""

    name, tier = "direct", Tier.HOST

    def __init__(self, readers: Collection[int], pids: Mapping[int, int], cores: CpuPool) -> None:
        super().__init__(readers)
        self._pids, self._cores = pids, cores

    def locate(self, block: Block) -> int:
        return block.address

    def pull(self, peer: int, location: int, target: Block) -> bool:
        nbytes, whole = target.nbytes, []
        step = max(-(-nbytes // self._cores.count), _LEAST_BYTES_A_CORE)

        def read(at: int) -> None:
            span = location + at, target.address + at, min(step, nbytes - at)
            whole.append(libc.read_process(self._pids[peer], *span))

        parts = [partial(read, at) for at in range(0, nbytes, step)]
        self._cores.run(parts, nbytes if len(parts) > 1 else 0)
        return all(whole)

    def close(self) -> None:
        """It holds nothing."""
