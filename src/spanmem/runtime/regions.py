"""Memory for stores, which counts against a budget and never moves or spills."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from spanmem.device import arrays, libc
from spanmem.device.gpu import DriverError, Gpu, check_cuda
from spanmem.errors import OutOfMemory
from spanmem.memory.buffer import Tier
from spanmem.memory.pools import device_slabs, host_slabs
from spanmem.memory.pools.host_slabs import HUGE_PAGE
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime.runtime import Runtime

LOCATIONS = ("cuda", "cpu", "disk")
_TIERS = {"cuda": Tier.DEVICE, "cpu": Tier.HOST}
_LEAST_MAPPED_BYTES = 128 << 20


def unstored_bytes(runtime: Runtime, tier: Tier) -> int:
    """Return what stores have left of a budget."""
    return runtime.unstored_bytes(tier)


def fits(runtime: Runtime, location: str, nbytes: int) -> bool:
    """Return whether a store of that size would leave a quarter of the budget to work in."""
    tier = _TIERS.get(location)
    return (
        not tier or nbytes <= unstored_bytes(runtime, tier) - runtime.memory.pools[tier].budget // 4
    )


def granule(runtime: Runtime, location: str) -> int:
    """Return the size of which each rank's share of a mapping is a multiple."""
    return (
        device_slabs.granule(runtime.gpu) if runtime.gpu and location == "cuda" else mmap.PAGESIZE
    )


class Region:
    """Zeroed memory for a store, which is freed with its last reference once the GPU is idle.

    It starts as ``nbytes`` of the budget. `private` gives it an address, or for a region that ranks
    share, `create_share` and then `map_shares`.
    """

    def __init__(self, runtime: Runtime, location: str, nbytes: int) -> None:
        self.location, self.nbytes, self.address = location, nbytes, 0
        self._runtime, self._mapped, self._resident = runtime, 0, 0
        self._undo = contextlib.ExitStack()
        self.free = weakref.finalize(self, _free, runtime.gpu, self._undo)
        self.free.atexit = False
        if tier := _TIERS.get(location):
            runtime.store_sizes[id(self._undo)] = tier, nbytes
            runtime.update_batch_sizes()
            self._undo.callback(runtime.update_batch_sizes)
            self._undo.callback(runtime.store_sizes.pop, id(self._undo))

    @classmethod
    def private(
        cls, runtime: Runtime, location: str, nbytes: int, *, rmm: bool = False
    ) -> "Region":
        """Return a region for this rank alone. With ``rmm``, device memory comes from RMM."""
        region = cls(runtime, location, max(nbytes, 1))
        try:
            region._keep_private(rmm)
        except BaseException:
            region.free()
            raise
        return region

    def create_share(self) -> int:
        """Allocate this rank's share. Return its descriptor, which lasts as long as the region."""
        runtime = self._runtime
        self._charge()
        if not self.nbytes:
            return -1
        if runtime.gpu and self.location == "cuda":
            descriptor = device_slabs.create_shared(runtime.gpu, self.nbytes)
        elif self.location == "cpu":
            descriptor = os.memfd_create("spanmem-store")
        else:
            with (
                runtime.memory.disk.reporting_errors(),
                runtime.memory.disk.folder.open_file() as f,
            ):
                os.posix_fallocate(f.fileno(), 0, self.nbytes)  # or a full disk would be a SIGBUS
                descriptor = os.dup(f.fileno())
        self._undo.callback(os.close, descriptor)
        if self.location == "cpu":
            os.ftruncate(descriptor, self.nbytes)
        return descriptor

    def map_shares(self, descriptors: Sequence[int], sizes: Sequence[int], own: int = 0) -> None:
        """Map every rank's share, end to end. Host memory then needs `page_lock`."""
        gpu = self._runtime.gpu if self.location == "cuda" else None
        if gpu:
            self.address = device_slabs.reserve(gpu, sum(sizes), self._undo)
            self._mapped = sum(sizes)
        else:
            self._reserve(sum(sizes), mmap.PAGESIZE)
        place = self.address
        for rank, (descriptor, nbytes) in enumerate(zip(descriptors, sizes, strict=True)):
            if nbytes and gpu:
                device_slabs.map_shared(gpu, place, nbytes, descriptor, self._undo)
                if rank == own:
                    self._clear(gpu, place, nbytes)
            elif nbytes:
                libc.map_file(place, nbytes, descriptor, at_random=self.location == "disk")
                if rank == own and self.location == "cpu" and self._runtime.gpu:
                    self._touch(place, nbytes)
            place += nbytes
        self._resident = libc.resident_file_bytes()

    def contains(self, address: int) -> bool:
        return 0 <= address - self.address < max(self._mapped, self.nbytes)

    def page_lock(self) -> None:
        """Page-lock host memory in one piece, since CUDA refuses a copy across two."""
        if (gpu := self._runtime.gpu) and self.location == "cpu":
            host_slabs.register(gpu, self.address, self._mapped)
            self._undo.callback(gpu.driver.cuMemHostUnregister, self.address)

    def drop_mapped_pages(self) -> None:
        """Leave a file's pages to the page cache, once too many count as this process's."""
        most = max(self._runtime.memory.pools[Tier.HOST].budget // 4, _LEAST_MAPPED_BYTES)
        if self.location == "disk" and libc.resident_file_bytes() > self._resident + most:
            libc.forget_pages(self.address, self._mapped)
            self._resident = libc.resident_file_bytes()

    def _keep_private(self, rmm: bool) -> None:
        runtime, gpu, location = self._runtime, self._runtime.gpu, self.location
        if location == "disk":
            self.nbytes = round_up(self.nbytes, mmap.PAGESIZE)
            self.map_shares([self.create_share()], [self.nbytes])
        elif gpu and location == "cuda":
            owner: Any = (
                self._from_rmm() if rmm else runtime.memory.allocate(Tier.DEVICE, self.nbytes)
            )
            self._undo.callback([owner].clear)
            self.address = owner.ptr if rmm else owner.address
            self._clear(gpu, self.address, self.nbytes)
        else:
            self._charge()
            length = round_up(self.nbytes, mmap.PAGESIZE)
            self._reserve(length, HUGE_PAGE if length > HUGE_PAGE else mmap.PAGESIZE)
            if not libc.commit(self.address, length):
                raise OutOfMemory("the system refuses more host memory; lower host_memory")
            if gpu:
                self._touch(self.address, length)
                self.page_lock()

    def _charge(self) -> None:
        if tier := _TIERS.get(self.location):
            charge = self._runtime.memory.charge(tier, self.nbytes)
            self._undo.callback([charge].clear)

    def _from_rmm(self) -> Any:
        import rmm

        resource = rmm.mr.get_current_device_resource()
        if resource is not self._runtime.memory.counted_resource:
            self._charge()
        try:
            return rmm.DeviceBuffer(size=self.nbytes, mr=resource)
        except MemoryError as error:
            raise OutOfMemory(f"RMM's current resource has no room ({error})") from None

    def _reserve(self, nbytes: int, alignment: int) -> None:
        start = libc.reserve_addresses(nbytes + alignment)
        self._undo.callback(libc.unmap, start, nbytes + alignment)
        self.address, self._mapped = round_up(start, alignment), nbytes

    def _touch(self, address: int, nbytes: int) -> None:
        """Fault pages in on all cores. That is far faster than pinning does it, and NUMA-local."""
        pages, cores = arrays.view(address, nbytes), self._runtime.cores
        step = round_up(-(-nbytes // cores.count), HUGE_PAGE)
        parts = (pages[at : at + step : mmap.PAGESIZE] for at in range(0, nbytes, step))
        tasks: list[Callable[[], object]] = [partial(part.fill, 0) for part in parts]
        cores.run(tasks, nbytes)

    @staticmethod
    def _clear(gpu: Gpu, address: int, nbytes: int) -> None:
        gpu.cupy.cuda.runtime.memsetAsync(address, 0, nbytes, gpu.default_stream.ptr)
        gpu.default_stream.synchronize()


def _free(gpu: Gpu | None, undo: contextlib.ExitStack) -> None:
    """Free a region. The collector may call this on any thread, whose CUDA context must stay."""
    with contextlib.ExitStack() as stack:
        if gpu:
            stack.enter_context(gpu.pushed_context())
            with contextlib.suppress(DriverError):  # views may be in use on any stream
                check_cuda(gpu.driver.cuCtxSynchronize())
        undo.close()
