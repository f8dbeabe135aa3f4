"""Device memory that other processes can map: a pool's slabs, and a store's shards."""

import itertools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from spanmem.device.gpu import DriverError, Gpu, check_cuda
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.slab_pool import plan_slabs


def _map(gpu: Gpu, address: int, nbytes: int, handle: Any) -> None:
    driver = gpu.driver
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = gpu.ordinal
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    check_cuda(driver.cuMemMap(address, nbytes, 0, handle, 0))
    try:
        check_cuda(driver.cuMemSetAccess(address, nbytes, [access], 1))
    except DriverError:
        driver.cuMemUnmap(address, nbytes)
        raise


def _by_descriptor(gpu: Gpu) -> Any:
    """Return CUDA's name for sharing memory through file descriptors."""
    return gpu.driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _shareable(gpu: Gpu) -> Any:
    """Return the properties of device memory that other processes can map."""
    driver = gpu.driver
    kind = driver.CUmemAllocationProp()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = gpu.ordinal
    kind.requestedHandleTypes = _by_descriptor(gpu)
    return kind


def granule(gpu: Gpu) -> int:
    """Return the size of which every mapping of device memory is a multiple."""
    least = gpu.driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(check_cuda(gpu.driver.cuMemGetAllocationGranularity(_shareable(gpu), least)))


def create_shared(gpu: Gpu, nbytes: int) -> int:
    """Return a descriptor of new memory, which lasts while it is open or mapped anywhere."""
    try:
        handle = check_cuda(gpu.driver.cuMemCreate(nbytes, _shareable(gpu), 0))
    except DriverError as error:
        if not error.out_of_memory:
            raise
        raise OutOfMemory("something outside the budget has filled the GPU; stop it") from None
    try:
        return int(
            check_cuda(gpu.driver.cuMemExportToShareableHandle(handle, _by_descriptor(gpu), 0))
        )
    finally:
        gpu.driver.cuMemRelease(handle)


def reserve(gpu: Gpu, nbytes: int, undo: ExitStack) -> int:
    """Reserve device addresses, which ``undo`` frees."""
    address = int(check_cuda(gpu.driver.cuMemAddressReserve(nbytes, 0, 0, 0)))
    undo.callback(gpu.driver.cuMemAddressFree, address, nbytes)
    return address


def map_shared(gpu: Gpu, address: int, nbytes: int, descriptor: int, undo: ExitStack) -> None:
    """Map the memory of a descriptor over reserved addresses, until ``undo`` is closed."""
    handle = check_cuda(gpu.driver.cuMemImportFromShareableHandle(descriptor, _by_descriptor(gpu)))
    undo.callback(gpu.driver.cuMemRelease, handle)
    _map(gpu, address, nbytes, handle)
    undo.callback(gpu.driver.cuMemUnmap, address, nbytes)


class DeviceSlabs:
    """The `Slabs` of the device pool.

    A slab keeps its number when it moves, so another process needs to import it only once. Each of
    ``on_release`` gets the number of a slab that is about to go back to the driver. The memory is
    free only once they return with the slab unmapped everywhere else.
    """

    def __init__(self, budget: int, gpu: Gpu) -> None:
        driver = gpu.driver
        self._gpu, self._kind = gpu, _shareable(gpu)
        self.size, self.count = plan_slabs(budget, granule(gpu))
        self.base = int(
            check_cuda(driver.cuMemAddressReserve(self.size * self.count, self.size, 0, 0))
        )
        self.on_release: tuple[Callable[[int], None], ...] = ()
        self._counter = itertools.count()
        self._numbers: dict[int, int] = {}
        self._handles: dict[int, Any] = {}

    def back(self, slot: int) -> bool:
        number = next(self._counter)
        try:
            handle = check_cuda(self._gpu.driver.cuMemCreate(self.size, self._kind, 0))
        except DriverError as error:
            if error.out_of_memory:
                return False
            raise
        self._handles[number] = handle
        self._numbers[slot] = number
        self._map(slot)
        return True

    def wait(self, first: int, last: int) -> None:
        """Return at once, since device slabs are usable as soon as they are backed."""

    def release(self, slot: int) -> None:
        if slot not in self._numbers:
            return
        self._unmap(slot)
        number = self._numbers[slot]
        for callback in self.on_release:
            callback(number)
        handle = self._handles[number]
        del self._numbers[slot], self._handles[number]
        check_cuda(self._gpu.driver.cuMemRelease(handle))

    def move(self, source: int, target: int) -> bool:
        self._unmap(source)
        self._numbers[target] = self._numbers[source]
        del self._numbers[source]
        self._map(target)
        return True

    def _map(self, slot: int) -> None:
        handle = self._handles[self._numbers[slot]]
        _map(self._gpu, self.base + slot * self.size, self.size, handle)

    def _unmap(self, slot: int) -> None:
        """Unmap a slot. After an error it may have no mapping, an "invalid value" to CUDA."""
        driver = self._gpu.driver
        self._gpu.default_stream.synchronize()  # freed memory may still be in use on that stream
        answer = driver.cuMemUnmap(self.base + slot * self.size, self.size)
        if answer[0] != driver.CUresult.CUDA_ERROR_INVALID_VALUE:
            check_cuda(answer)

    def slabs_under(self, address: int, nbytes: int) -> list[int]:
        """Return the numbers of the slabs under a range."""
        start = address - self.base
        slots = range(start // self.size, -(-(start + nbytes) // self.size))
        return [self._numbers[slot] for slot in slots]

    def export(self, number: int) -> int:
        """Return a file descriptor for a slab, which the caller closes."""
        self._gpu.activate()
        export = self._gpu.driver.cuMemExportToShareableHandle
        return int(check_cuda(export(self._handles[number], _by_descriptor(self._gpu), 0)))


class PeerSlabs:
    """Maps another process's `DeviceSlabs`, each at the slot that it has there.

    So a block is in one piece here too, and takes one copy. Calls raise `DriverError` where mapping
    is not possible.
    """

    def __init__(self, gpu: Gpu, size: int, count: int) -> None:
        self._gpu, self._size, self._count = gpu, size, count
        self.base = int(check_cuda(gpu.driver.cuMemAddressReserve(size * count, size, 0, 0)))
        self.handles: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._lock = threading.Lock()

    def import_slab(self, number: int, descriptor: int) -> None:
        """Import a slab from its file descriptor, unless it is imported already."""
        adopt = self._gpu.driver.cuMemImportFromShareableHandle
        with self._lock:
            if number not in self.handles:
                self.handles[number] = check_cuda(adopt(descriptor, _by_descriptor(self._gpu)))

    def map_slabs(self, first: int, numbers: list[int]) -> None:
        """Map imported slabs at the slots from ``first`` on."""
        with self._lock:
            for slot, number in enumerate(numbers, first):
                if self._numbers.get(slot) != number:
                    self._clear(slot)
                    _map(self._gpu, self.base + slot * self._size, self._size, self.handles[number])
                    self._numbers[slot] = number

    def release_slab(self, number: int) -> None:
        """Unmap and release a slab, so that its owner can free it."""
        self._gpu.activate()
        with self._lock:
            for slot in [slot for slot, found in self._numbers.items() if found == number]:
                self._clear(slot)
            if number in self.handles:
                check_cuda(self._gpu.driver.cuMemRelease(self.handles.pop(number)))

    def close(self) -> None:
        self._gpu.activate()
        for number in list(self.handles):
            self.release_slab(number)
        check_cuda(self._gpu.driver.cuMemAddressFree(self.base, self._size * self._count))

    def _clear(self, slot: int) -> None:
        if self._numbers.pop(slot, None) is not None:
            check_cuda(self._gpu.driver.cuMemUnmap(self.base + slot * self._size, self._size))
