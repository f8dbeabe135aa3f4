"""Where a plan's rows come from: files, memory, or several plans one after another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby

import pyarrow as pa

from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Placement, Run
from spanmem.dataset.plan import Step, among
from spanmem.files.source import Source
from spanmem.streaming import Sender, compute
from spanmem.table import schemas
from spanmem.table.merge import Coalescer, merge


def evened(chunks: Iterable[Chunk], most_bytes: int) -> Iterator[Chunk]:
    """Small frames of one part are joined up to ``most_bytes``, and large ones cut to a batch."""
    for part, own in groupby(chunks, lambda chunk: chunk.part):
        coalescer = Coalescer(most_bytes)
        for _, frame in own:
            for piece in frame.pieces():
                yield from (Chunk(part, merge(run)) for run in coalescer.add(piece))
        yield from (Chunk(part, merge(run)) for run in coalescer.flush())


def good_bytes(run: Run) -> int:
    """Of a frame that is worth the Python around its kernels."""
    return min(run.memory.batch_bytes // 2, 128 << 20 if run.memory.gpu else 4 << 20)


class Scan(Step):
    is_local = True

    def __init__(self, source: Source, ranks: int) -> None:
        super().__init__(source.schema)
        self.source, self._ranks = source, ranks
        if (known := source.partitioning) and known.partitions >= ranks:
            self.placement = Placement(known.keys, known.partitions)

    def describe(self) -> str:
        placed = f", {self.placement}" if self.placement else ""
        return f"read {self.source.description}: {', '.join(self.schema.names)}{placed}"

    def _with_at_least(self, names: Sequence[str]) -> Step:
        return Scan(self.source.select(names or self.schema.names[:1]), self._ranks)

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        sink.send_metadata(self.placement)
        with closing(self.source.read(ctx, run.read_allowance, bool(self.placement))) as tables:
            frames = (Chunk(max(part, 0), f) for part, table in tables for f in table._frames())
            chunks = evened(frames, good_bytes(run))
            while chunk := await compute(next, chunks, None):
                await sink.send(chunk)


class Held(Step):
    """Rows that the ranks keep, spillable."""

    is_local = True

    def __init__(self, schema: pa.Schema, chunks: list[Chunk], description: str) -> None:
        super().__init__(schema)
        self.chunks: list[Chunk] | None = chunks
        self._description = description

    def describe(self) -> str:
        placed = f", {self.placement}" if self.placement else ""
        return f"{self._description}: {', '.join(self.schema.names)}{placed}"

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        assert self.chunks is not None
        sink.send_metadata(self.placement)
        for chunk in self.chunks:
            await sink.send(chunk)


class Concat(Step):
    is_local = True

    def __init__(self, steps: Sequence[Step]) -> None:
        schema = steps[0].schema
        for place, step in enumerate(steps):
            schema = schemas.merge(schema, step.schema, "dataset 0", f"dataset {place}")
        super().__init__(schema, *steps)
        self.inputs_in_order = sum(step.inputs_in_order for step in steps)

    def describe(self) -> str:
        return "concat"

    def _with_at_least(self, names: Sequence[str]) -> Step:
        return Concat([step.narrowed(among(self.schema, names)) for step in self.inputs])

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        for inlet in inlets:
            await inlet.open()
        sink.send_metadata(None)
        first = 0
        for step, inlet in zip(self.inputs, inlets, strict=True):
            async for part, frame in inlet.receiver:
                await sink.send(Chunk(first + part * (step.inputs_in_order > 1), frame))
            first += step.inputs_in_order
