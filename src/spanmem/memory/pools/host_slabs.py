"""Host memory for a pool: private huge pages, pinned where there is a GPU."""

from concurrent.futures import Future

from spanmem.device import arrays, libc
from spanmem.device.gpu import DriverError, Gpu, check_cuda
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.ranges import round_up
from spanmem.memory.pools.slab_pool import plan_slabs
from spanmem.threads import ThreadPool

HUGE_PAGE = 2 << 20
_PINNING_THREADS = 8


def register(gpu: Gpu, address: int, nbytes: int) -> None:
    """Page-lock host memory, and map it for the GPU."""
    gpu.activate()
    flags = gpu.driver.CU_MEMHOSTREGISTER_PORTABLE | gpu.driver.CU_MEMHOSTREGISTER_DEVICEMAP
    try:
        check_cuda(gpu.driver.cuMemHostRegister(address, nbytes, flags))
    except DriverError as error:
        raise OutOfMemory(f"cannot pin more host memory ({error}); lower host_memory") from None


class HostSlabs:
    """The `Slabs` of the host pool.

    Pinning them is several times faster than ``cudaHostAlloc``: threads fault huge pages in, and
    the driver only has to register them. That runs in the background, from `back` to `wait`.
    """

    def __init__(self, budget: int, gpu: Gpu | None) -> None:
        self.size, self.count = plan_slabs(budget, 64 << 10)
        self.base = round_up(libc.reserve_addresses(self.size * self.count + HUGE_PAGE), HUGE_PAGE)
        self._gpu = gpu
        self._threads = ThreadPool("pin", _PINNING_THREADS)
        self._pinning: dict[int, Future[None]] = {}

    def back(self, slot: int) -> bool:
        address = self.base + slot * self.size
        if not libc.commit(address, self.size):
            return False
        if self._gpu:
            # Noted before the work starts, so that `release` can always wait for it or cancel it.
            pinning = self._pinning[slot] = Future()
            self._threads.submit(self._pin, self._gpu, address, pinning)
        return True

    def _pin(self, gpu: Gpu, address: int, pinning: Future[None]) -> None:
        if not pinning.set_running_or_notify_cancel():
            return
        try:
            arrays.view(address, self.size)[::4096] = 0
            register(gpu, address, self.size)
        except BaseException as error:
            pinning.set_exception(error)
        else:
            pinning.set_result(None)

    def wait(self, first: int, last: int) -> None:
        if self._gpu:
            for slot in range(first, last + 1):
                self._pinning[slot].result()

    def release(self, slot: int) -> None:
        address = self.base + slot * self.size
        pinning = self._pinning.get(slot)
        if self._gpu and pinning:
            pinned = not pinning.cancel() and pinning.exception() is None
            del self._pinning[slot]
            if pinned:
                check_cuda(self._gpu.driver.cuMemHostUnregister(address))
        libc.decommit(address, self.size)

    def move(self, source: int, target: int) -> bool:
        self.release(source)
        return self.back(target)
