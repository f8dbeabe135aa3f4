"""Device memory for a pool, in slabs that other processes can map."""

import itertools
from collections.abc import Callable
from typing import Any

from spanmem.device.gpu import DriverError, Gpu, checked
from spanmem.memory.pool import plan_slabs


def _map(gpu: Gpu, address: int, nbytes: int, handle: Any) -> None:
    driver = gpu.driver
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = gpu.ordinal
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    checked(driver.cuMemMap(address, nbytes, 0, handle, 0))
    try:
        checked(driver.cuMemSetAccess(address, nbytes, [access], 1))
    except DriverError:
        driver.cuMemUnmap(address, nbytes)
        raise


def _by_descriptor(gpu: Gpu) -> Any:
    return gpu.driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class DeviceSlabs:
    """A slab keeps its number when it moves, so another process needs to map it only once.

    ``on_release`` gets the number of a slab that is about to go back to the driver. The memory is
    free only once it returns with the slab unmapped everywhere else.
    """

    def __init__(self, budget: int, gpu: Gpu) -> None:
        driver = gpu.driver
        self._gpu = gpu
        self._kind = driver.CUmemAllocationProp()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = gpu.ordinal
        self._kind.requestedHandleTypes = _by_descriptor(gpu)
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granule = checked(driver.cuMemGetAllocationGranularity(self._kind, least))
        self.size, self.count = plan_slabs(budget, granule)
        self.base = int(
            checked(driver.cuMemAddressReserve(self.size * self.count, self.size, 0, 0))
        )
        self.on_release: Callable[[int], None] = lambda number: None
        self._counter = itertools.count()
        self._numbers: dict[int, int] = {}
        self._handles: dict[int, Any] = {}

    def back(self, place: int) -> bool:
        try:
            handle = checked(self._gpu.driver.cuMemCreate(self.size, self._kind, 0))
        except DriverError as error:
            if error.out_of_memory:
                return False
            raise
        number = next(self._counter)
        self._handles[number] = handle
        self._place(number, place)
        return True

    def wait(self, first: int, last: int) -> None:
        """Slabs are usable as soon as they are backed."""

    def release(self, place: int) -> None:
        number = self._lift(place)
        self.on_release(number)
        checked(self._gpu.driver.cuMemRelease(self._handles.pop(number)))

    def move(self, source: int, target: int) -> bool:
        self._place(self._lift(source), target)
        return True

    def _place(self, number: int, place: int) -> None:
        _map(self._gpu, self.base + place * self.size, self.size, self._handles[number])
        self._numbers[place] = number

    def _lift(self, place: int) -> int:
        self._gpu.home.synchronize()  # freed memory may still be in use on that stream
        checked(self._gpu.driver.cuMemUnmap(self.base + place * self.size, self.size))
        return self._numbers.pop(place)

    def locate(self, address: int) -> tuple[int, int]:
        """The number of the slab behind an address, and the offset in it."""
        place, offset = divmod(address - self.base, self.size)
        return self._numbers[place], offset

    def export(self, number: int) -> int:
        """A file descriptor for a slab, which the caller closes."""
        self._gpu.activate()
        export = self._gpu.driver.cuMemExportToShareableHandle
        return int(checked(export(self._handles[number], _by_descriptor(self._gpu), 0)))


class ForeignSlab:
    """Another process's slab, mapped at ``address``. Raises `DriverError` if it cannot be."""

    def __init__(self, gpu: Gpu, descriptor: int, nbytes: int) -> None:
        driver = gpu.driver
        self._gpu, self._nbytes = gpu, nbytes
        handle = checked(driver.cuMemImportFromShareableHandle(descriptor, _by_descriptor(gpu)))
        try:
            self.address = int(checked(driver.cuMemAddressReserve(nbytes, 0, 0, 0)))
            try:
                _map(gpu, self.address, nbytes, handle)
            except DriverError:
                driver.cuMemAddressFree(self.address, nbytes)
                raise
        finally:
            driver.cuMemRelease(handle)  # the mapping keeps the memory

    def close(self) -> None:
        self._gpu.activate()
        checked(self._gpu.driver.cuMemUnmap(self.address, self._nbytes))
        checked(self._gpu.driver.cuMemAddressFree(self.address, self._nbytes))
