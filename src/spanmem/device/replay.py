"""Kernels that are queued together again and again, as a CUDA graph."""

import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from spanmem.device.gpu import Gpu, checked, parameters

Kernel = tuple[str, int, Sequence[int | tuple[int, ...]]]
"""Its name, blocks and arguments."""


class Replay:
    """It is built node by node, since a stream capture would upset other threads' calls."""

    def __init__(self, gpu: Gpu, source: Path, threads: int, kernels: Iterable[Kernel]) -> None:
        driver = gpu.driver
        graph = checked(driver.cuGraphCreate(0))
        try:
            before: list[Any] = []
            for name, blocks, arguments in kernels:
                node = driver.CUDA_KERNEL_NODE_PARAMS()
                node.func = gpu.function(source, name)
                node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
                _words, pointers = parameters(arguments)
                node.kernelParams = pointers.buffer_info()[0]
                before = [checked(driver.cuGraphAddKernelNode(graph, before, len(before), node))]
            self._ready = checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        self._launch = driver.cuGraphLaunch
        weakref.finalize(self, driver.cuGraphExecDestroy, self._ready).atexit = False

    def queue(self, stream: int) -> None:
        checked(self._launch(self._ready, stream))
