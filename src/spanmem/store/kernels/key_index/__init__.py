"""The hash table from a `KVStore`'s keys to the numbers of their rows."""

import secrets
from typing import NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.regions import Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.rows import download, upload
from spanmem.store.kernels.scratch import ScratchSpace

SLOT_BYTES = 16
KERNELS = KernelModule(__file__)

_DISK_KEYS_PER_PASS = 1 << 11  # after so many, the pages that they touched are unmapped


class KeyTable(NamedTuple):
    """A `KeyIndex` as kernels take it. kernels.cu describes the slots."""

    slots: int
    capacity: int
    seed: int


class KeyIndex:
    """A KeyIndex maps 64-bit keys to row numbers, with open addressing. It never grows.

    Keys and rows are addresses where the scratch space's kernels run. A table that lies elsewhere,
    in host memory or on the disk, is searched by the CPU, which waits for the GPU.
    """

    def __init__(self, runtime: Runtime, location: str, capacity: int) -> None:
        self.capacity = capacity
        self.location = location
        nbytes = SLOT_BYTES * (capacity + 1)
        self._region = Region.private(runtime, location, nbytes, rmm=runtime.memory.rmm)
        # The seed is random, so that keys which come in another table's order do not pile up.
        seed = secrets.randbits(63)
        self._table = KeyTable(slots=self._region.address, capacity=capacity, seed=seed)

    def find(self, scratch: ScratchSpace, count: int, keys: int) -> int:
        """Return each key's row, or -1 where it has none."""
        return self._run(scratch, "find", count, keys)

    def remove(self, scratch: ScratchSpace, count: int, keys: int) -> int:
        """Remove keys, and return the rows that they had. Each row comes once, among -1s."""
        return self._run(scratch, "remove_keys", count, keys)

    def insert(self, scratch: ScratchSpace, count: int, keys: int, rows: int) -> None:
        """Add keys, which must be distinct, and for which there must be room."""
        self._run(scratch, "insert", count, keys, rows)

    def entries(
        self, scratch: ScratchSpace, first_slot: int, max_slots: int
    ) -> tuple[int, int, int]:
        """Return the count, keys and rows of a run of slots, of which there are capacity + 1."""
        gpu = scratch.gpu if self.location == "cuda" else None
        slot_count = min(max_slots, self.capacity + 1 - first_slot)
        address = self._table.slots + SLOT_BYTES * first_slot
        data = arrays.view(address, SLOT_BYTES * slot_count, None, gpu)
        with scratch.arrays_in_budget():
            slots = data.view(np.int64).reshape(-1, 2)
            occupied = arrays.namespace(gpu).flatnonzero(slots[:, 1])
            keys = slots[occupied, 0]
            rows = slots[occupied, 1] - 1
        self._region.drop_mapped_pages()
        if gpu:
            return len(occupied), scratch.adopt(keys), scratch.adopt(rows)
        return len(occupied), upload(scratch, keys), upload(scratch, rows)

    def _run(self, scratch: ScratchSpace, name: str, count: int, keys: int, rows: int = 0) -> int:
        """Run a kernel that reads ``rows``, or with none writes new ones, and return those."""
        if self.location == ("cuda" if scratch.gpu else "cpu"):
            rows = rows or scratch.take(8 * count)
            KERNELS.run(scratch, name, count, keys, self._table, rows)
            return rows

        host = scratch.on_host()
        host_keys = download(scratch, keys, 8 * count)
        results = scratch.keep(np.empty(0 if rows else count, np.int64))
        host_rows = download(scratch, rows, 8 * count) if rows else arrays.address_of(results)
        per_pass = _DISK_KEYS_PER_PASS if self.location == "disk" else max(count, 1)
        for start in range(0, count, per_pass):
            size = min(per_pass, count - start)
            KERNELS.run(host, name, size, host_keys + 8 * start, self._table, host_rows + 8 * start)
            self._region.drop_mapped_pages()
        return rows or upload(scratch, results)


def mark_found(scratch: ScratchSpace, count: int, rows: int, found: int) -> None:
    """Write a boolean at ``found`` for each result of `KeyIndex.find`."""
    KERNELS.run(scratch, "mark_found", count, rows, found)
