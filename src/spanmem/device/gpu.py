"""One GPU as this process uses it: its context, streams, events, copies and kernel launches."""

import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from spanmem.device import compiler
from spanmem.device.discovery import Card, install_command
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


def parameters(arguments: Sequence[int | tuple[int, ...]]) -> tuple["array[int]", "array[int]"]:
    """The words, and a pointer among them for each argument."""
    flat: list[int] = []
    starts = []
    for argument in arguments:
        starts.append(len(flat))
        flat += argument if isinstance(argument, tuple) else (argument,)
    words = array("q", flat)
    first = words.buffer_info()[0]
    return words, array("q", [first + 8 * start for start in starts])


class Gpu:
    """Making one creates the card's CUDA context.

    ``home`` is the default stream. ``down`` and ``up`` carry copies to and from the host, so that
    both directions run at once and beside kernels, and ``across`` those from other ranks.
    """

    def __init__(self, card: Card, cache_dir: str) -> None:
        try:
            import cupy
            from cuda.bindings import driver

            self.cupy, self.driver = cupy, driver
            checked(driver.cuInit(0))
            self.ordinal = self._find(card)
            self._context = checked(driver.cuDevicePrimaryCtxRetain(self.ordinal))
            self.activate()
            self.home = cupy.cuda.Stream.null
            self.down, self.up, self.across = (cupy.cuda.Stream(non_blocking=True) for _ in "123")
            self.multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
        except (ImportError, RuntimeError) as error:
            raise DeviceUnusable(
                f"cannot start CUDA on GPU {card.index} ({card.name}): {error}. {_cure(error)}, "
                "or choose device='cpu'"
            ) from error
        self.card = card
        self.recorder = Recorder()
        """A manager puts its own here."""
        self._cache_dir = cache_dir
        self._lock = threading.Lock()
        self._modules: dict[tuple[Path, tuple[str, ...]], Any] = {}
        self._functions: dict[tuple[Path, str, tuple[str, ...], int], Any] = {}

    def _find(self, card: Card) -> int:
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
    def visiting(self) -> Iterator[None]:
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
        return self.home if stream.ptr == self.cupy.cuda.Stream.ptds.ptr else stream

    def record(self, stream: Stream) -> Event:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record(stream)
        return event

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queue a copy between any two addresses. Pinned ranges must lie in one registration."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

    def launch(
        self,
        source: Path,
        name: str,
        grid: tuple[int, int],
        threads: int,
        arguments: Sequence[int | tuple[int, ...]],
        stream: Stream,
        *,
        shared_bytes: int = 0,
        defines: tuple[str, ...] = (),
    ) -> None:
        """Queue a kernel whose parameters are 64-bit words, or as tuples structs of them."""
        function = self.function(source, name, defines, shared_bytes)
        _words, pointers = parameters(arguments)
        shape = (*grid, 1, threads, 1, 1, shared_bytes)
        checked(
            self.driver.cuLaunchKernel(function, *shape, stream.ptr, pointers.buffer_info()[0], 0)
        )

    def prepare(
        self, source: Path, name: str, threads: int, arguments: Sequence[int | tuple[int, ...]]
    ) -> tuple["array[int]", Callable[[int, int], None]]:
        """For launches where microseconds count. Gives the parameters' words, to change in place,
        and a function of the number of blocks and a stream's pointer.
        """
        function, launch = self.function(source, name), self.driver.cuLaunchKernel
        words, pointers = parameters(arguments)

        def queue(blocks: int, stream: int) -> None:
            at = pointers.buffer_info()[0]
            checked(launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, at, 0))

        return words, queue

    def function(
        self, source: Path, name: str, defines: tuple[str, ...] = (), shared_bytes: int = 0
    ) -> Any:
        """A kernel, which is compiled and loaded on first use."""
        key = (source, name, defines, shared_bytes)
        return self._functions.get(key) or self._load(*key)

    def _load(self, source: Path, name: str, defines: tuple[str, ...], shared_bytes: int) -> Any:
        driver = self.driver
        with self._lock:
            if (source, defines) not in self._modules:
                arch = "sm_{}{}".format(*self.card.capability)
                with self.recorder.span("compile", "NVRTC"):
                    cubin = compiler.build(source, arch, defines, self._cache_dir)
                    self._modules[source, defines] = checked(driver.cuModuleLoadData(cubin))
            module = self._modules[source, defines]
            function = checked(driver.cuModuleGetFunction(module, name.encode()))
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if shared_bytes > checked(driver.cuFuncGetAttribute(most, function)):
                checked(driver.cuFuncSetAttribute(function, most, shared_bytes))
            self._functions[source, name, defines, shared_bytes] = function
            return function
