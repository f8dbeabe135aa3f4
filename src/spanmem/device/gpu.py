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
    def __init__(self, status: Any) -> None:
        super().__init__(f"the CUDA driver answered {status.name}")
        self.out_of_memory = status.name == "CUDA_ERROR_OUT_OF_MEMORY"


def checked(answer: tuple[Any, ...]) -> Any:
    """The value of a ``cuda.bindings.driver`` call, or a `DriverError`."""
    if answer[0]:
        raise DriverError(answer[0])
    return answer[1] if len(answer) > 1 else None


def _cure(error: Exception) -> str:
    if isinstance(error, DriverError) and error.out_of_memory:
        return "Each process needs room there for a context: stop others on it, start fewer ranks"
    return f"Check that the card has room, run {install_command()}"


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


class Gpu:
    """Making one creates the card's CUDA context.

    ``home`` is the default stream. ``down`` and ``up`` carry copies to and from the host, so that
    both directions run at once and beside kernels, and ``across`` those from other ranks.
    """

    def __init__(self, card: DeviceInfo, cache_dir: str) -> None:
        try:
            import cupy
            from cuda.bindings import driver

            self.cupy, self.driver = cupy, driver
            checked(driver.cuInit(0))
            self.ordinal = self._find(card)
            self._context = checked(driver.cuDevicePrimaryCtxRetain(self.ordinal))
            self.activate()
            self.default_stream = cupy.cuda.Stream.null
            self.d2h_stream, self.h2d_stream, self.peer_stream = (
                cupy.cuda.Stream(non_blocking=True) for _ in "123"
            )
            self.multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        except (ImportError, RuntimeError) as error:
            raise DeviceUnusable(
                f"cannot start CUDA on GPU {card.index} ({card.name}): {error}. {_cure(error)}, "
                "or choose device='cpu'"
            ) from error
        self.info = card
        self.recorder = Recorder()
        """The recorder of the rank that uses this GPU."""
        self.cache_dir = cache_dir
        self.loaded_code: dict[Hashable, Any] = {}
        """The modules and kernels that `cuda_compiler.load` has put in the context."""

    def _find(self, card: DeviceInfo) -> int:
        """CUDA's number for a card, which need not be NVML's."""
        for ordinal in range(checked(self.driver.cuDeviceGetCount())):
            uuid = bytes(checked(self.driver.cuDeviceGetUuid(ordinal)).bytes)
            if uuid.hex() == card.uuid[4:].replace("-", ""):
                return ordinal
        raise RuntimeError("CUDA does not list it; set CUDA_VISIBLE_DEVICES to its UUID")

    def activate(self) -> None:
        """Make this the calling thread's device."""
        checked(self.driver.cuCtxSetCurrent(self._context))

    @contextmanager
    def pushed_context(self) -> Iterator[None]:
        """`activate`, and then go back to the thread's own device."""
        self.driver.cuCtxPushCurrent(self._context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def current_stream(self) -> Stream:
        return self.cupy.cuda.get_current_stream(self.ordinal)

    def torch_stream(self) -> Stream | None:
        """torch's current stream, if torch is in use and that is not CuPy's too."""
        if not (cuda := _torch_cuda()):
            return None
        stream = cuda.current_stream(self.ordinal)
        if stream.cuda_stream == self.current_stream().ptr:
            return None
        return self.cupy.cuda.Stream.from_external(stream)

    def callers_streams(self) -> Callable[[], ExitStack]:
        """Gives contexts in which any thread has the streams that this one has now."""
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
        """A stream that is behind this one and means the same on every thread.

        The per-thread default stream does not, but the home stream waits for it.
        """
        return self.default_stream if stream.ptr == self.cupy.cuda.Stream.ptds.ptr else stream

    def record(self, stream: Stream) -> Event:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record(stream)
        return event

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queue a copy between any two addresses. Pinned ranges must lie in one registration."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)
