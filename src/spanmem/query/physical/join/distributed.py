"""The join across ranks, which chooses what to move."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.batches import positional_schema, table_of
from spanmem.query.physical.exchange import BatchExchange, by_keys, open_exchange, partitions_for
from spanmem.query.physical.join.hash_join import LEFT, RIGHT, BoundJoin, HashJoin, join_frames
from spanmem.query.physical.join.runtime_filter import RuntimeFilter
from spanmem.query.physical.join.spec import SIDES, JoinSpec, key_type
from spanmem.query.physical.plan import PlanNode, in_schema_order
from spanmem.query.physical.task_context import (
    BatchStream,
    GlobalSize,
    HashPartitioning,
    PartitionBatch,
    TaskContext,
    gather_from_ranks,
    global_sizes,
    rename_partitioning,
)
from spanmem.runtime.runtime import Runtime
from spanmem.streaming import Sender
from spanmem.table import schemas, types
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute import int_float
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


class _JoinPartitioning(NamedTuple):
    """How a side is partitioned: by which of the join's keys, by number, and into how many."""

    keys: tuple[int, ...]
    partitions: int


class DistributedJoin(PlanNode):
    """Where keys need a cast, each side's frames get the cast ones as further columns."""

    reorders_freely = True

    def __init__(self, left: PlanNode, right: PlanNode, recipe: JoinSpec) -> None:
        sides, self._recipe = (left.schema, right.schema), recipe
        self._casts = [key_type(sides, names) for names in zip(*recipe.keys, strict=True)]
        kinds, keys = [list(schema.types) for schema in sides], (list[int](), list[int]())
        for side in (LEFT, RIGHT):
            for name, cast in zip(recipe.keys[side], self._casts, strict=True):
                keys[side].append(len(kinds[side]) if cast else sides[side].get_field_index(name))
                kinds[side] += [cast] if cast else []
            if not self._casts:  # every row matches every other
                keys[side].append(len(kinds[side]))
                kinds[side].append(pa.int8())
        terms = BoundJoin(recipe.how, recipe.nulls_equal, tuple(kinds), tuple(map(tuple, keys)), ())
        fields, outputs = [], list[tuple[int | None, int | None]]()
        for output in recipe.outputs:
            name, sources = output.name, output.sources
            if (first := sources[LEFT]) is not None and sources[RIGHT] is not None:
                key = recipe.keys[LEFT].index(first)
                fields.append(pa.field(name, kinds[LEFT][keys[LEFT][key]]))
                outputs.append((keys[LEFT][key], keys[RIGHT][key]))
                continue
            side = LEFT if first is not None else RIGHT
            place = sides[side].get_field_index(sources[side])
            field = sides[side][place].with_name(name)
            fields.append(field.with_nullable(field.nullable or terms.keeps_unmatched(1 - side)))
            outputs.append((place, None) if side == LEFT else (None, place))
        super().__init__(schemas.with_distinct_names(pa.schema(fields)), left, right)
        self._terms = replace(terms, outputs=outputs)
        if (known := self._layout(LEFT, left.partitioning)) == self._layout(
            RIGHT, right.partitioning
        ):
            self.partitioning = known and self._placed(*known)
        self._together = known is not None and known == self._layout(RIGHT, right.partitioning)
        waiting = left.open_scans if self._together else min(left.open_scans, 1)
        self.open_scans = max(left.open_scans, right.open_scans + waiting)

    def signature(self) -> str:
        return self.describe() + ", with nulls equal" * self._recipe.nulls_equal

    def describe(self) -> str:
        pairs = (a if a == b else f"{a} = {b}" for a, b in zip(*self._recipe.keys, strict=True))
        way = (
            "with no shuffle: already partitioned" if self._together else "by broadcast or shuffle"
        )
        return f"{self._recipe.how} join on {', '.join(pairs) or 'nothing'}, {way}"

    def _recipe_for(self, names: Sequence[str]) -> JoinSpec:
        by_name = {output.name: output for output in self._recipe.outputs}
        return replace(self._recipe, outputs=tuple(by_name[name] for name in names))

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        recipe = self._recipe_for(names)
        return [
            in_schema_order(
                step.schema, recipe.keys[side], [o.sources[side] for o in recipe.outputs]
            )
            for side, step in enumerate(self.inputs)
        ]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        return DistributedJoin(inputs[LEFT], inputs[RIGHT], self._recipe_for(names))

    def _hashes_alike(self, side: int, key: int) -> bool:
        own = self.inputs[side].schema.field(self._recipe.keys[side][key]).type
        return types.hashed_as(own) == types.hashed_as(self._casts[key] or own)

    def _layout(self, side: int, placement: HashPartitioning | None) -> _JoinPartitioning | None:
        """The one that a side has already."""
        names = self._recipe.keys[side]
        if placement is None or not set(placement.keys) <= set(names):
            return None
        keys = tuple(map(names.index, placement.keys))
        alike = all(self._hashes_alike(side, key) for key in keys)
        return _JoinPartitioning(keys, placement.partitions) if alike else None

    def _names(self, side: int) -> dict[str, str]:
        """The new names of a side's columns, unless rows without that side make them null."""
        outputs, whole = self._recipe.outputs, not self._terms.keeps_unmatched(1 - side)
        kept = (output for output in outputs if whole or output.is_shared)
        return {old: output.name for output in kept if (old := output.sources[side]) is not None}

    def _placed(self, keys: Sequence[int], partitions: int) -> HashPartitioning | None:
        for side in (LEFT, RIGHT):
            own = HashPartitioning(tuple(self._recipe.keys[side][key] for key in keys), partitions)
            alike = all(self._hashes_alike(side, key) for key in keys)
            if keys and alike and (found := rename_partitioning(own, self._names(side))):
                return found
        return None

    def _prepared(self, side: int, frame: RecordBatch) -> RecordBatch:
        runtime, schema, added = frame.runtime, self.inputs[side].schema, []
        for name, cast in zip(self._recipe.keys[side], self._casts, strict=True):
            if cast:
                added.append(
                    self._cast(name, frame.column(schema.get_field_index(name)), cast, runtime)
                )
        if not self._casts:
            added.append(compute.nulls(runtime, pa.int8(), frame.rows).with_mask(None))
        return RecordBatch.from_columns(runtime, frame.rows, [frame, *added]) if added else frame

    def _cast(self, name: str, key: FlatColumn, type: pa.DataType, runtime: Runtime) -> FlatColumn:
        """A value that the other side's type cannot reach matches nothing, like a null."""
        rounds = int_float.rounds(runtime, key) if int_float.may_round(key.type, type) else None
        if not (rounds and int_float.any_true(runtime, rounds)):
            with contextlib.suppress(OverflowError):
                return compute.cast(runtime, key, type) or key
        if self._recipe.nulls_equal or any(output.is_shared for output in self._recipe.outputs):
            raise OverflowError(
                f"a value of key {name!r} ({key.type}) does not fit {type}, in which the keys are "
                "compared; cast both keys to a type that holds it"
            )
        if rounds:
            unmatched = compute.logic(runtime, ScalarOp.OR, rounds, compute.is_null(runtime, key))
            key = key.with_mask(compute.negation(runtime, unmatched).data)
        else:
            key = compute.null_beyond(runtime, key, type)
        return compute.cast(runtime, key, type) or key

    def _all_prepared(self, side: int, frames: list[RecordBatch]) -> list[RecordBatch]:
        return [self._prepared(side, frame) for frame in frames]

    async def run(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
    ) -> None:
        layouts = [self._layout(side, await inlet.open()) for side, inlet in enumerate(inlets)]
        if (layout := layouts[LEFT]) and layout == layouts[RIGHT]:
            self.notes[:] = ["no shuffle"]
            await self._by_partition(ctx, run, inlets, sink, layout, [None, None])
            return
        sizes = await _sample(ctx, run, inlets)
        small = min(
            (LEFT, RIGHT),
            key=lambda side: (not sizes[side].is_complete, sizes[side].budgets_filled, -side),
        )
        if not sizes[small].is_complete:
            await inlets[small].read_all()
            sizes = await global_sizes(ctx, run, [inlet.size for inlet in inlets])
        for side in (small, 1 - small):
            own, other = sizes[side], sizes[1 - side]
            can = ctx.size == 1 or not self._terms.must_know_matches(side)
            cheap = own.nbytes * (ctx.size - 1) <= other.nbytes + (1 << 20) or not other.is_complete
            if own.is_complete and own.budgets_filled <= 1 and can and cheap:
                self.notes[:] = [f"broadcast the {SIDES[side]} side"]
                await self._broadcast(ctx, run, inlets, sink, side)
                return
        keys = tuple(range(len(self._terms.keys[LEFT])))
        fresh = _JoinPartitioning(
            keys,
            partitions_for(sizes[small].budgets_filled, sizes[small].operator_budget, ctx.size),
        )
        layout = layouts[1 - small] or layouts[small] or fresh
        moved = [side for side in (small, 1 - small) if layouts[side] != layout]
        named = " and ".join(SIDES[side] for side in moved)
        self.notes[:] = [f"shuffled {named} into {layout.partitions}"]
        sieve = None
        if 1 - small in moved and not self._terms.keeps_unmatched(1 - small):
            other = sizes[1 - small]
            if not other.is_complete or other.rows >= 2 * sizes[small].rows:
                sieve = await self._sieve(ctx, run, inlets[small], small, sizes[small])
        async with contextlib.AsyncExitStack() as stack:
            movers: list[BatchExchange | None] = [None, None]
            for side in moved:
                places = tuple(self._terms.keys[side][key] for key in layout.keys)
                schema = positional_schema(self._terms.types[side])
                moving = open_exchange(ctx, run, layout.partitions, schema, by_keys(places))
                movers[side] = mover = await stack.enter_async_context(moving)
                await self._move(run, inlets[side], side, mover, None if side == small else sieve)
            if sieve:
                self.notes.append(f"after a Bloom filter dropped {sieve.dropped:,} rows here")
            del sieve
            await self._by_partition(ctx, run, inlets, sink, layout, movers)

    async def _sieve(
        self, ctx: Context, run: TaskContext, inlet: BatchStream, side: int, size: GlobalSize
    ) -> RuntimeFilter | None:
        keys = self._terms.keys[side]
        vectors = (self._prepared(side, chunk.frame).columns(keys) for chunk in inlet.buffered)
        return await RuntimeFilter.of(ctx, run, vectors, size.rows, size.operator_budget)

    async def _move(
        self,
        run: TaskContext,
        inlet: BatchStream,
        side: int,
        to: BatchExchange,
        sieve: RuntimeFilter | None,
    ) -> None:
        def prepare(frame: RecordBatch) -> Iterator[RecordBatch]:
            frame = self._prepared(side, frame)
            yield sieve.apply(frame, self._terms.keys[side]) if sieve else frame

        await run.map_in_order(
            inlet.put_back(), prepare, lambda chunk: run.compute(to.insert, chunk.frame)
        )
        await to.finish()

    async def _broadcast(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
        side: int,
    ) -> None:
        table = table_of(self.inputs[side].schema, inlets[side].take_buffered(), run.runtime)
        if ctx.size > 1:
            table = await run.compute(_compact, table)
        frames = [
            frame
            for theirs in await gather_from_ranks(ctx, table)
            for frame in theirs.record_batches()
        ]
        del table
        frames = await run.compute(self._all_prepared, side, frames)
        matcher = await run.compute(HashJoin, run, self._terms, side, frames)
        placement = inlets[1 - side].partitioning
        late = self._terms.must_know_matches(side)
        sink.send_metadata(
            placement := None if late else rename_partitioning(placement, self._names(1 - side))
        )
        await run.map_in_order(
            inlets[1 - side].put_back(),
            lambda frame: matcher.probe(self._prepared(1 - side, frame)),
            lambda chunk: sink.send(chunk if placement else PartitionBatch(0, chunk.frame)),
        )
        if late:
            await run.send(matcher.unpaired_build_rows(), sink)

    async def _by_partition(
        self,
        ctx: Context,
        run: TaskContext,
        inlets: list[BatchStream],
        sink: Sender[PartitionBatch],
        layout: _JoinPartitioning,
        movers: list[BatchExchange | None],
    ) -> None:
        keys, count = layout
        sink.send_metadata(placement := self._placed(keys if self._casts else (), count))
        for part in range(-(-ctx.rank * count // ctx.size), -(-(ctx.rank + 1) * count // ctx.size)):
            sides = [
                await mover.take(part)
                if mover
                else await run.compute(self._all_prepared, side, await inlets[side].take(part))
                for side, mover in enumerate(movers)
            ]
            await run.send(
                join_frames(ctx, run, self._terms, sides), sink, part if placement else 0
            )


def _compact(table: Table) -> Table:
    return table_of(
        table.schema, [frame.compact() for frame in table.record_batches()], table._runtime
    )


async def _sample(ctx: Context, run: TaskContext, inlets: list[BatchStream]) -> list[GlobalSize]:
    """Reads both sides at an even pace until one ends, and then enough of the other to judge."""
    while await min(reversed(inlets), key=lambda inlet: inlet.nbytes).read_ahead():
        pass
    ended, other = inlets if inlets[LEFT].ended else reversed(inlets)
    enough = min(ended.nbytes * ctx.size, run.operator_budget) if ctx.size > 1 else 0
    while other.nbytes <= enough and await other.read_ahead():
        pass
    return await global_sizes(ctx, run, [inlet.size for inlet in inlets])
