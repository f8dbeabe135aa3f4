"""Replays a fixed sequence of kernels as one CUDA graph."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from spanmem.device.gpu import Gpu, check_cuda
from spanmem.device.kernels.arguments import KernelParameters


@dataclass(frozen=True)
class GraphNode:
    """One launch of a loaded kernel."""

    function: Any
    blocks: int
    threads: int
    parameters: KernelParameters


class CudaGraph:
    """Kernels that run one after another, and are queued by a single call.

    The graph is built node by node, since a stream capture would upset other threads' calls.
    """

    def __init__(self, gpu: Gpu, nodes: Iterable[GraphNode]) -> None:
        driver = gpu.driver
        graph = check_cuda(driver.cuGraphCreate(0))
        try:
            previous: list[Any] = []
            for node in nodes:
                launch = driver.CUDA_KERNEL_NODE_PARAMS()
                launch.func = node.function
                launch.gridDimX, launch.gridDimY, launch.gridDimZ = node.blocks, 1, 1
                launch.blockDimX, launch.blockDimY, launch.blockDimZ = node.threads, 1, 1
                launch.kernelParams = node.parameters.address
                added = check_cuda(
                    driver.cuGraphAddKernelNode(graph, previous, len(previous), launch)
                )
                previous = [added]
            self._executable = check_cuda(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        self._launch_graph = driver.cuGraphLaunch
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream_pointer: int) -> None:
        """Queue all the kernels."""
        check_cuda(self._launch_graph(self._executable, stream_pointer))
