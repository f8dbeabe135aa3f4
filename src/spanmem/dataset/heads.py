"""The first rows of a sort, as a top-k, and those of any other step."""

from collections.abc import Sequence

from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Run, from_all
from spanmem.dataset.frames import emptied, first_rows
from spanmem.dataset.plan import Step
from spanmem.dataset.sorting import Ordered
from spanmem.streaming import Sender
from spanmem.table import compute
from spanmem.table.compute.operands import Constant, Outcome
from spanmem.table.frame import Frame
from spanmem.table.sort import locate
from spanmem.table.vector import INT32, Vector

_LEAST_CANDIDATES = 1 << 14


class Top(Ordered):
    """Each rank's first rows in the order. Once it has enough, worse rows are dropped unsorted."""

    is_local = True

    def __init__(self, source: Step, by: Sequence[str], signs: Sequence[int], count: int) -> None:
        super().__init__(source, by, signs)
        self._count = count

    def describe(self) -> str:
        return f"top {self._count:,} of each rank by {self._ways()}"

    def _with_at_least(self, names: Sequence[str]) -> Step:
        return Top(self._narrow_input(names), self.by, self.signs, self._count)

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        await inlets[0].open()
        sink.send_metadata(None)
        memory, enough = run.memory, max(2 * self._count, _LEAST_CANDIDATES)
        kept, bound, held = list[Frame](), list[Vector](), 0

        def prune() -> None:
            nonlocal held
            kept[:] = list(first_rows(self._sorted(ctx, run, kept[:]), self._count))
            held = sum(frame.rows for frame in kept)
            if held == self._count:
                bound[:] = kept[-1].part(kept[-1].rows - 1, 1).vectors(self._keys)

        def offer(frame: Frame) -> None:
            nonlocal held
            if bound:
                places = locate(memory, frame.vectors(self._keys), bound, self.signs, ties=True)
                better = compute.compare(memory, Outcome.EQUAL, places, Constant(INT32, 0))
                assert better is not None
                frame = frame.filter(better)
            if frame.rows:
                kept.append(frame)
                if (held := held + frame.rows) >= enough:
                    prune()

        async for _, frame in inlets[0].receiver:
            first = enough if not bound and frame.rows > 2 * enough else frame.rows
            await run.do(offer, frame.part(0, first))
            if first < frame.rows:
                await run.do(offer, frame.part(first, frame.rows - first))
        if held > self._count:
            await run.do(prune)
        await run.send(emptied(kept), sink)


class Head(Step):
    def __init__(self, source: Step, count: int) -> None:
        super().__init__(source.schema, source)
        self._count = count

    def describe(self) -> str:
        return f"head {self._count:,}"

    def _with_at_least(self, names: Sequence[str]) -> Step:
        return Head(self.inputs[0].narrowed(names), self._count)

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        await (inlet := inlets[0]).open()
        while inlet.rows < self._count and await inlet.read_ahead():
            pass
        inlet.receiver.close()
        before = sum((await from_all(ctx, inlet.rows))[: ctx.rank])
        sink.send_metadata(None)
        await run.send(first_rows(emptied(inlet.take_kept()), self._count - before), sink)
