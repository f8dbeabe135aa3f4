"""The one way to call a kernel, on either device.

An operator's folder has a ``kernels.cu`` and a ``cpu.py``. Their kernels have the same names, and
take the same arguments: 64-bit words, and structs of them.
"""

import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from spanmem.device import forks
from spanmem.device.gpu import Gpu, Stream, check_cuda
from spanmem.device.kernels import cache, cuda_compiler
from spanmem.device.kernels.arguments import Argument, KernelParameters
from spanmem.device.kernels.cuda_graph import CudaGraph, GraphNode

# Threads that enter Numba's modules in different orders would each get half of them.
_lock = threading.Lock()
forks.guard(sys.modules[__name__], forks.LOADING)


class KernelTarget(Protocol):
    """Where kernels run: on a stream of a GPU, or with no GPU on the calling thread."""

    @property
    def gpu(self) -> Gpu | None: ...

    @property
    def stream(self) -> Stream: ...


@dataclass(frozen=True)
class CurrentStream:
    """The `KernelTarget` of code that has no `Work`: CuPy's current stream, or the CPU."""

    gpu: Gpu | None

    @property
    def stream(self) -> Stream:
        return self.gpu.current_stream() if self.gpu else None


class BoundKernel:
    """A CUDA kernel whose arguments are laid out once, for launches where microseconds count."""

    def __init__(self, gpu: Gpu, function: Any, threads: int, arguments: Sequence[Argument]):
        self._launch_kernel = gpu.driver.cuLaunchKernel
        self._function = function
        self._threads = threads
        self._parameters = KernelParameters(arguments)
        self.words = self._parameters.words
        """The arguments' words, to change in place before a launch."""

    def launch(self, blocks: int, stream_pointer: int) -> None:
        """Queue the kernel with its current `words`."""
        shape = blocks, 1, 1, self._threads, 1, 1, 0
        address = self._parameters.address
        check_cuda(self._launch_kernel(self._function, *shape, stream_pointer, address, 0))


class KernelModule:
    """The kernels in the folder of the file ``beside``, which is usually ``__file__``.

    Nothing is imported or compiled until a kernel is first called.
    """

    def __init__(self, beside: str, *, cuda_file: str = "kernels.cu", cpu_file: str = "cpu.py"):
        self.source = Path(beside).with_name(cuda_file)
        self._cpu_file = Path(beside).with_name(cpu_file)
        self._cpu_module: Any = None

    @property
    def cpu(self) -> Any:
        """The module of Numba kernels, for those that take arrays or give a result."""
        if self._cpu_module is None:
            with _lock:
                self._cpu_module = import_module(cache.module_of(self._cpu_file))
        return self._cpu_module

    @property
    def is_loaded_on_cpu(self) -> bool:
        return self._cpu_module is not None

    def launch(
        self,
        target: KernelTarget,
        name: str,
        *arguments: Argument,
        grid: tuple[int, int],
        threads: int = 256,
        shared_bytes: int = 0,
        defines: tuple[str, ...] = (),
    ) -> None:
        """Queue a kernel on the target's stream, or on a CPU run it now.

        The keywords matter only on a GPU. ``defines`` are macros that choose a compilation.
        """
        gpu = target.gpu
        if gpu is None:
            getattr(self.cpu, name)(*arguments)
            return
        function = cuda_compiler.load(gpu, self.source, name, defines, shared_bytes)
        parameters = KernelParameters(arguments)
        shape = *grid, 1, threads, 1, 1, shared_bytes
        stream = target.stream.ptr
        check_cuda(gpu.driver.cuLaunchKernel(function, *shape, stream, parameters.address, 0))

    def run(
        self,
        target: KernelTarget,
        name: str,
        count: int,
        *arguments: Argument,
        tile: int = 256,
        threads: int = 256,
        grid: tuple[int, int] | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """`launch` a kernel whose first argument is its number of items, unless that is 0.

        By default the grid has a block for each ``tile`` items.
        """
        if count:
            grid = grid or (-(-count // tile), 1)
            self.launch(
                target,
                name,
                count,
                *arguments,
                grid=grid,
                threads=threads,
                shared_bytes=shared_bytes,
            )

    def bind(self, gpu: Gpu, name: str, *arguments: Argument, threads: int = 256) -> BoundKernel:
        """Prepare a CUDA kernel that is launched again and again with few changes."""
        return BoundKernel(gpu, cuda_compiler.load(gpu, self.source, name), threads, arguments)

    def record(
        self, gpu: Gpu, launches: Iterable[tuple[str, int, Sequence[Argument]]], *, threads: int
    ) -> CudaGraph:
        """Make one CUDA graph of several launches, each a name, a block count and arguments."""
        nodes = [
            GraphNode(
                function=cuda_compiler.load(gpu, self.source, name),
                blocks=blocks,
                threads=threads,
                parameters=KernelParameters(arguments),
            )
            for name, blocks, arguments in launches
        ]
        return CudaGraph(gpu, nodes)
