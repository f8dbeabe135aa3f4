"""A program in memory of its own, ready to run again and again."""

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Event, Gpu
from spanmem.graph.sampling.direct.program import SampleCapacity, SamplingProgram
from spanmem.graph.sampling.inputs.request import SamplePlan, SampleRequest
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels import launches
from spanmem.graph.sampling.kernels.launches import KERNELS, SamplerLaunch
from spanmem.graph.sampling.kernels.structs import THREADS, LinkTable, SeedArray
from spanmem.memory.block import fence
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels import rows
from spanmem.store.kernels.scratch import ScratchSpace


class SamplerWorkspace:
    """One call at a time uses it, and ends with `release`."""

    def __init__(
        self, step: ScratchSpace, topology: GraphTopology, plan: SamplePlan, sizes: SampleCapacity
    ) -> None:
        self.sizes = sizes
        self.nbytes = SamplingProgram(step, topology, plan, sizes).nbytes
        self._block = step.allocate(self.nbytes)
        self._program = program = SamplingProgram(step, topology, plan, sizes, self._block.address)
        self.shape, table = program.shape, np.array(program.pieces, np.int64)
        rows.copy(step, program.piece_table, rows.upload(step, table), table.nbytes)
        self._handing = len(table), program.piece_table
        self._used: tuple[int, Event] | None = None
        if step.gpu:
            self._prepare(step.gpu)

    def _prepare(self, gpu: Gpu) -> None:
        program, count = self._program, self.shape.cells
        self._found = np.frombuffer(gpu.cupy.cuda.alloc_pinned_memory(8 * count), np.int64, count)
        report = SamplerLaunch("report", 1, (count, program.cells, arrays.address_of(self._found)))
        kernels = [(each.name, each.blocks, each.arguments) for each in (*program.launches, report)]
        self._replay = KERNELS.record(gpu, kernels, threads=THREADS)
        self._planting = [
            KERNELS.bind(gpu, "plant", 0, SeedArray(0, 0), nodes, bed, threads=THREADS)
            for nodes, bed in zip(program.nodes, program.beds, strict=True)
        ]
        self._hand_over = KERNELS.bind(gpu, "hand_over", *self._handing, 0, threads=THREADS)

    def run(self, step: ScratchSpace, request: SampleRequest) -> list[int]:
        """Gives the cells. On a GPU this is the only wait of a sample."""
        program, gpu = self._program, step.gpu
        if self._used and (self._used[0] != step.stream.ptr or self._used[0] == 2):
            step.stream.wait_event(self._used[1])  # each thread has a stream 2 of its own
        step.fill(program.cells, program.cleared, 0xFF)
        for relation, links in request.excluded.items():
            _upload_links(step, links, program.link_tables[relation])
        for kind, first, ids, times in request.seeds:
            if not (count := ids.shape[0]):
                continue
            limits = times.part(step, 0, count, 8).origin if times else 0
            seeds = SeedArray(*readable(step, ids), limits, first, request.seed)
            if gpu:
                words = self._planting[kind].words
                words[0], words[1], words[2], words[3], words[4], words[5] = count, *seeds
                self._planting[kind].launch(-(-count // THREADS), step.stream.ptr)
            else:
                KERNELS.cpu.plant(count, seeds, program.nodes[kind], program.beds[kind])
        if gpu:
            self._replay.launch(step.stream.ptr)
            step.stream.synchronize()
        else:
            for launch in program.launches:
                launch.run(step)
        found = self._found if gpu else step.view(program.cells, self.shape.cells, np.int64)
        cells: list[int] = found.tolist()
        return cells

    def hand_over(self, step: ScratchSpace, out: int, count: int) -> None:
        """Writes the ``count`` words of the sample's `Outcome`."""
        if step.gpu:
            self._hand_over.words[2] = out
            self._hand_over.launch(launches.blocks_for(count, 4 * THREADS), step.stream.ptr)
        else:
            KERNELS.cpu.hand_over(*self._handing, out)

    def release(self, step: ScratchSpace) -> None:
        if step.gpu:
            self._used = step.stream.ptr, fence(step.gpu, step.stream, [self._block])


def _upload_links(step: ScratchSpace, links: Array, address: int) -> None:
    """Writes a `LinkTable` at an address. The links themselves last as long as the step."""
    table = LinkTable(rows.upload(step, links) if links.size else 0, links.shape[1])
    words = np.array(table, np.int64)
    rows.copy(step, address, rows.upload(step, words), words.nbytes)


def readable(step: ScratchSpace, ids: InputArray) -> tuple[int, int]:
    """An address and a width at which kernels can read some ids."""
    count, width = ids.shape[0], ids.dtype.itemsize
    if ids.dtype.kind != "i" or width < 4:
        return ids.ids(step, 0, count), 8
    return ids.address if ids.on_device else ids.part(step, 0, count, width).origin, width
