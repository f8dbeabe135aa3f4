"""Sort, as a range shuffle; its first rows, as a top-k; and the first rows of anything."""

from collections.abc import Iterator, Sequence

import numpy as np

from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Run, from_all, size_of, totals
from spanmem.dataset.functions import table_of
from spanmem.dataset.grouping import emptied
from spanmem.dataset.moving import FAN_OUT, Router, across_ranks, partitions_for, split, unnamed
from spanmem.dataset.plan import Step, among, places_of
from spanmem.streaming import Sender
from spanmem.table import compute, types
from spanmem.table.compute.operands import Constant, Outcome
from spanmem.table.frame import Frame
from spanmem.table.merge import merge
from spanmem.table.sort import locate, sort_order
from spanmem.table.vector import INT32, Vector

_SAMPLES_A_RANGE = 64
_LEAST_CANDIDATES = 1 << 14


class _Ordered(Step):
    def __init__(self, source: Step, by: Sequence[str], signs: Sequence[int]) -> None:
        super().__init__(source.schema, source)
        self.by, self.signs, self._keys = by, signs, places_of(source.schema, by)

    def _ways(self) -> str:
        pairs = zip(self.by, self.signs, strict=True)
        return ", ".join(name + " descending" * (sign < 0) for name, sign in pairs)

    def _narrow_input(self, names: Sequence[str]) -> Step:
        return self.inputs[0].narrowed(among(self.schema, names, self.by))

    def _sample(self, frames: Sequence[Frame], wanted: float, room: int) -> list[Frame]:
        """The keys of about ``wanted`` rows, or of as many as fit half the room; one at least."""
        rng, rows = np.random.default_rng(0), np.array([frame.rows for frame in frames])
        key_bytes = sum(frame.select(self._keys).nbytes for frame in frames)
        count = max(round(min(wanted, rows.sum() * room / 2 / max(key_bytes, 1))), 1)
        samples = []
        for frame, own in zip(frames, rng.multinomial(count, rows / rows.sum()), strict=True):
            if own:
                picked = rng.integers(0, frame.rows, own, np.int32)
                keys = frame.select(self._keys).take(Vector.of_array(frame.memory, picked, INT32))
                samples.append(Frame.of(frame.memory, own, keys.vectors(range(len(self._keys)))))
        return samples

    def _router(self, samples: list[Frame], ranges: int, *, ties: bool) -> Router:
        sample, keys = merge(samples), range(len(self._keys))
        memory = sample.memory
        ordered = sample.take(sort_order(memory, sample.vectors(keys), self.signs))
        places = (np.arange(1, ranges) * sample.rows // ranges).astype(np.int32)
        bounds = ordered.take(Vector.of_array(memory, places, INT32)).vectors(keys)
        return lambda frame: locate(
            memory, frame.vectors(self._keys), bounds, self.signs, ties=ties
        )

    def _sorted(self, ctx: Context, run: Run, frames: list[Frame]) -> Iterator[Frame]:
        """Takes the frames out of the list. Rows that equal a bound need no sorting, so each split
        makes headway however often a key repeats.
        """
        if not frames:
            return
        if run.fits(*(size := size_of(frames))):
            whole = merge(list(emptied(frames)))
            order = sort_order(run.memory, whole.vectors(self._keys), self.signs)
            yield from whole.take(order).pieces()
            return
        ranges = min(partitions_for(run.parts_for(*size), run.room), FAN_OUT // 2)
        samples = self._sample(frames, ranges * _SAMPLES_A_RANGE, run.room)
        router = self._router(samples, ranges, ties=True)
        for place, part in enumerate(split(ctx, run, frames, 2 * ranges - 1, router)):
            yield from emptied(part) if place % 2 else self._sorted(ctx, run, part)


class Sort(_Ordered):
    def describe(self) -> str:
        return f"sort by {self._ways()}, as a range shuffle"

    def _with_at_least(self, names: Sequence[str]) -> Step:
        return Sort(self._narrow_input(names), self.by, self.signs)

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        await inlets[0].open()
        await inlets[0].read_all()
        frames, own = inlets[0].take_kept(), inlets[0].rows
        (total,) = await totals(ctx, run, [inlets[0].seen])
        if ctx.size == 1 or not total.rows:
            sink.send_metadata(None)
            await run.send(self._sorted(ctx, run, frames), sink)
            return
        ranges = partitions_for(total.parts, total.room, ctx.size)
        share = own / total.rows
        wanted = share * max(ranges * _SAMPLES_A_RANGE, 1024)
        samples = frames and await run.do(self._sample, frames, wanted, int(share * total.room))
        schema = unnamed([types.plain(self.schema[key].type) for key in self._keys])
        table = table_of(schema, [await run.do(merge, samples)] if samples else [], run.memory)
        samples = [frame for theirs in await from_all(ctx, table) for frame in theirs._frames()]
        router = await run.do(lambda: self._router(samples, ranges, ties=False))
        async with across_ranks(ctx, run, ranges, self.schema, router) as mover:
            await mover.finish(frames)
            sink.send_metadata(None)
            for part in mover.shuffler.local_partitions:
                await run.send(self._sorted(ctx, run, await mover.take(part)), sink)


class Top(_Ordered):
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


def first_rows(frames: Iterator[Frame], count: int) -> Iterator[Frame]:
    while count > 0 and (frame := next(frames, None)):
        yield frame.part(0, min(count, frame.rows)).compact()
        count -= frame.rows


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
