"""Runs a sampling program, again and again, in memory of its own."""

import struct

import numpy as np

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Event, Gpu
from spanmem.graph.sampling.direct.program import SampleCapacity, SamplingProgram
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.request import SampleRequest
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.launches import KERNELS, SamplerLaunch, blocks_for, seed_array
from spanmem.graph.sampling.kernels.structs import THREADS, LinkTable, SeedArray
from spanmem.memory.block import fence
from spanmem.store.kernels import rows
from spanmem.store.kernels.scratch import ScratchSpace

_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which is another stream on each thread

_SEED_ARGUMENTS = struct.Struct(f"{1 + len(SeedArray._fields)}q")
"""The arguments of ``load_seeds`` that change with each call: the count and the `SeedArray`."""


class SamplerWorkspace:
    """A `SamplingProgram` with its block of memory. On a GPU, its hops replay as one CUDA graph.

    One call at a time may use it: `run`, then `pack_output` if the sample fits, and then `release`.
    """

    def __init__(
        self,
        scratch: ScratchSpace,
        topology: GraphTopology,
        plan: SamplePlan,
        capacity: SampleCapacity,
    ) -> None:
        self.capacity = capacity
        self.nbytes = SamplingProgram(scratch, topology, plan, capacity).nbytes
        self._block = scratch.allocate(self.nbytes)
        self._program = SamplingProgram(scratch, topology, plan, capacity, self._block.address)
        self.layout = self._program.layout
        _copy_words(
            scratch, self._program.segment_table, np.array(self._program.segments, np.int64)
        )
        self._last_stream = 0
        self._last_use: Event | None = None
        if scratch.gpu:
            self._prepare_launches(scratch.gpu)

    def _prepare_launches(self, gpu: Gpu) -> None:
        """Record the hops as a CUDA graph, and bind the two kernels whose arguments change."""
        program = self._program
        cell_count = self.layout.cell_count
        pinned = gpu.cupy.cuda.alloc_pinned_memory(8 * cell_count)
        self._cells_on_host = np.frombuffer(pinned, np.int64, cell_count)
        arguments = cell_count, program.cells, arrays.address_of(self._cells_on_host)
        copy_cells = SamplerLaunch("copy_cells", 1, arguments)
        self._cuda_graph = KERNELS.record(gpu, [*program.launches, copy_cells], threads=THREADS)

        no_seeds = SeedArray(ids=0, width=0)
        self._load_seeds = [
            KERNELS.bind(gpu, "load_seeds", 0, no_seeds, nodes, outputs, threads=THREADS)
            for nodes, outputs in zip(program.node_tables, program.seed_outputs, strict=True)
        ]
        self._pack_output = KERNELS.bind(
            gpu, "pack_output", len(program.segments), program.segment_table, 0, threads=THREADS
        )

    def run(self, scratch: ScratchSpace, request: SampleRequest) -> list[int]:
        """Draw a sample, and return the cells' values. On a GPU this is a sample's only wait."""
        program = self._program
        gpu = scratch.gpu
        if self._last_use is not None:
            stream = scratch.stream
            if stream.ptr != self._last_stream or stream.ptr == _PER_THREAD_STREAM:
                stream.wait_event(self._last_use)
        scratch.fill(program.cells, program.cleared_bytes, 0xFF)
        for edge_type, links in request.excluded.items():
            _upload_link_table(scratch, links, program.link_tables[edge_type])

        for node_type, first, ids, times in request.seeds:
            count = ids.shape[0]
            if not count:
                continue
            times_address = times.part(scratch, 0, count, 8).origin if times else 0
            seeds = seed_array(scratch, ids, times_address, first, request.rng_seed)
            if gpu:
                kernel = self._load_seeds[node_type]
                _SEED_ARGUMENTS.pack_into(kernel.words, 0, count, *seeds)
                kernel.launch(-(-count // THREADS), scratch.stream.ptr)
            else:
                nodes, outputs = program.node_tables[node_type], program.seed_outputs[node_type]
                KERNELS.cpu.load_seeds(count, seeds, nodes, outputs)

        if gpu:
            self._cuda_graph.launch(scratch.stream.ptr)
            scratch.stream.synchronize()
            cells = self._cells_on_host
        else:
            for launch in program.launches:
                launch.run(scratch)
            cells = scratch.view(program.cells, self.layout.cell_count, np.int64)
        values: list[int] = cells.tolist()
        return values

    def pack_output(self, scratch: ScratchSpace, count: int, out: int) -> None:
        """Queue the writing of the ``count`` words of the `PackedSample` to the address ``out``."""
        if scratch.gpu:
            self._pack_output.words[-1] = out
            self._pack_output.launch(blocks_for(count, 4 * THREADS), scratch.stream.ptr)
        else:
            KERNELS.cpu.pack_output(len(self._program.segments), self._program.segment_table, out)

    def release(self, scratch: ScratchSpace) -> None:
        """End a use, so that the next use, or the memory's next owner, waits for what is queued."""
        if scratch.gpu:
            self._last_use = fence(scratch.gpu, scratch.stream, [self._block])
            self._last_stream = scratch.stream.ptr


def _upload_link_table(scratch: ScratchSpace, links: Array, address: int) -> None:
    """Write a `LinkTable` at an address. The links themselves last as long as ``scratch``."""
    keys = rows.upload(scratch, links) if links.size else 0
    _copy_words(scratch, address, np.array(LinkTable(keys=keys, size=links.shape[1]), np.int64))


def _copy_words(scratch: ScratchSpace, address: int, words: Array) -> None:
    rows.copy(scratch, address, rows.upload(scratch, words), words.nbytes)
