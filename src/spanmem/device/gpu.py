"""One GPU as this process uses it: its context, streams, events, and copies."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from spanmem.device.discovery import DeviceInfo, install_command
from spanmem.errors import DeviceUnusable
from spanmem.stats import Recorder

Stream = Any
"""A ``cupy.cuda.Stream``."""
Event = Any
"""A ``cupy.cuda.Event``."""


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""

    def __init__(self, status: Any) -> None:
        super().__init__(f"the CUDA driver answered {status.name}")
        self.out_of_memory = status.name == "CUDA_ERROR_OUT_OF_MEMORY"


def check_cuda(answer: tuple[Any, ...]) -> Any:
    """Return the value of a ``cuda.bindings.driver`` call, or raise `DriverError`."""
    if answer[0]:
        raise DriverError(answer[0])
    return answer[1] if len(answer) > 1 else None


def _remedy(error: Exception) -> str:
    if isinstance(error, DriverError) and error.out_of_memory:
        return "Each process needs room there for a context: stop others on it, start fewer ranks"
    return f"Check that the card has room, run {install_command()}"


def _torch_cuda() -> Any:
    """Return ``torch.cuda``, but only if the program has imported torch and used the GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


class Gpu:
    """A GPU that this process uses. Making one creates its CUDA context.

    ``d2h_stream`` and ``h2d_stream`` carry copies to and from the host, so that both directions run
    at once and beside kernels. ``peer_stream`` carries copies from other ranks.
    """

    def __init__(self, info: DeviceInfo, cache_dir: str) -> None:
        try:
            import cupy
            from cuda.bindings import driver

            self.cupy, self.driver = cupy, driver
            check_cuda(driver.cuInit(0))
            self.ordinal = self._find_ordinal(info)
            self._context = check_cuda(driver.cuDevicePrimaryCtxRetain(self.ordinal))
            self.activate()
            self.default_stream = cupy.cuda.Stream.null
            self.d2h_stream = cupy.cuda.Stream(non_blocking=True)
            self.h2d_stream = cupy.cuda.Stream(non_blocking=True)
            self.peer_stream = cupy.cuda.Stream(non_blocking=True)
            self.multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        except (ImportError, RuntimeError) as error:
            raise DeviceUnusable(
                f"cannot start CUDA on GPU {info.index} ({info.name}): {error}. {_remedy(error)}, "
                "or choose device='cpu'"
            ) from error
        self.info = info
        self.recorder = Recorder()
        """The recorder of the rank that uses this GPU."""
        self.cache_dir = cache_dir
        self.loaded_code: dict[Hashable, Any] = {}
        """The modules and kernels that `cuda_compiler.load` has put in the context."""

    def _find_ordinal(self, info: DeviceInfo) -> int:
        """Return CUDA's number for a GPU, which need not be NVML's."""
        for ordinal in range(check_cuda(self.driver.cuDeviceGetCount())):
            uuid = bytes(check_cuda(self.driver.cuDeviceGetUuid(ordinal)).bytes)
            if uuid.hex() == info.uuid[4:].replace("-", ""):
                return ordinal
        raise RuntimeError("CUDA does not list it; set CUDA_VISIBLE_DEVICES to its UUID")

    def activate(self) -> None:
        """Make this the calling thread's device."""
        check_cuda(self.driver.cuCtxSetCurrent(self._context))

    @contextmanager
    def pushed_context(self) -> Iterator[None]:
        """Make this the calling thread's device for a block, and then restore the thread's own."""
        self.driver.cuCtxPushCurrent(self._context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def current_stream(self) -> Stream:
        """Return CuPy's current stream."""
        return self.cupy.cuda.get_current_stream(self.ordinal)

    def torch_stream(self) -> Stream | None:
        """Return torch's current stream, if torch is in use and that is not CuPy's too."""
        if not (cuda := _torch_cuda()):
            return None
        stream = cuda.current_stream(self.ordinal)
        if stream.cuda_stream == self.current_stream().ptr:
            return None
        return self.cupy.cuda.Stream.from_external(stream)

    def callers_streams(self) -> Callable[[], ExitStack]:
        """Return a maker of contexts that give any thread the streams that this one has now."""
        ours, cuda = self.shared_handle(self.current_stream()), _torch_cuda()
        theirs = cuda and cuda.current_stream(self.ordinal)

        def enter() -> ExitStack:
            stack = ExitStack()
            stack.enter_context(ours)
            if cuda:
                stack.enter_context(cuda.stream(theirs))
            return stack

        return enter

    def shared_handle(self, stream: Stream) -> Stream:
        """Return a stream that is ordered after this one, and means the same on every thread.

        The per-thread default stream does not, but the legacy default stream waits for it.
        """
        return self.default_stream if stream.ptr == self.cupy.cuda.Stream.ptds.ptr else stream

    def record(self, stream: Stream, *, sleeps: bool = False) -> Event:
        """Return an event that fires when the work now on a stream has run.

        A thread that waits for it spins on a core, unless it ``sleeps``, which wakes later.
        """
        event = self.cupy.cuda.Event(block=sleeps, disable_timing=True)
        event.record(stream)
        return event

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queue a copy between any two addresses. Pinned ranges must lie in one registration."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
