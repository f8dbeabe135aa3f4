"""Finds a key's row. A table in host memory or on the disk is searched by the CPU."""

import secrets

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.rows import download, upload
from spanmem.store.kernels.scratch import ScratchSpace

SLOT_BYTES = 16
_DISK_KEYS = 1 << 11
_KERNELS = KernelModule(__file__)


class KeyIndex:
    """Its seed is random, so that keys which come in another table's order do not pile up."""

    def __init__(self, runtime: Runtime, location: str, capacity: int) -> None:
        self.capacity, self.location = capacity, location
        self._region = Region.private(
            runtime, location, SLOT_BYTES * (capacity + 1), rmm=runtime.memory.rmm
        )
        self._table = self._region.address, capacity, secrets.randbits(63)

    def find(self, step: ScratchSpace, count: int, keys: int) -> int:
        """Each key's row, or -1."""
        return self._run(step, "find", count, keys)

    def remove(self, step: ScratchSpace, count: int, keys: int) -> int:
        """The rows that the keys had, each once, among -1s."""
        return self._run(step, "remove_keys", count, keys)

    def insert(self, step: ScratchSpace, count: int, keys: int, rows: int) -> None:
        self._run(step, "insert", count, keys, rows)

    def entries(self, step: ScratchSpace, first: int, most: int) -> tuple[int, int, int]:
        """The count, keys and rows of some slots, of which there are ``capacity`` + 1."""
        gpu, count = (
            step.gpu if self.location == "cuda" else None,
            min(most, self.capacity + 1 - first),
        )
        data = arrays.view(self._table[0] + SLOT_BYTES * first, SLOT_BYTES * count, None, gpu)
        with step.arrays_in_budget():
            slots = data.view(np.int64).reshape(-1, 2)
            taken = arrays.namespace(gpu).flatnonzero(slots[:, 1])
            found = slots[taken, 0], slots[taken, 1] - 1
        self._region.drop_mapped_pages()
        keys, rows = (step.adopt(part) if gpu else upload(step, part) for part in found)
        return len(taken), keys, rows

    def _run(self, step: ScratchSpace, name: str, count: int, keys: int, given: int = 0) -> int:
        if self.location == ("cuda" if step.gpu else "cpu"):
            rows = given or step.take(8 * count)
            _KERNELS.run(step, name, count, keys, self._table, rows)
            return rows
        keys, host = download(step, keys, 8 * count), step.on_host()
        answers = step.keep(np.empty(0 if given else count, np.int64))
        rows = download(step, given, 8 * count) if given else arrays.address_of(answers)
        most = _DISK_KEYS if self.location == "disk" else max(count, 1)
        for at in range(0, count, most):
            _KERNELS.run(
                host, name, min(most, count - at), keys + 8 * at, self._table, rows + 8 * at
            )
            self._region.drop_mapped_pages()
        return given or upload(step, answers)


def mark_found(step: ScratchSpace, count: int, rows: int, found: int) -> None:
    _KERNELS.run(step, "mark_found", count, rows, found)
