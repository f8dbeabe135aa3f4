"""The join across ranks, which measures its inputs and then broadcasts or shuffles them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.codegen.pipeline import ProjectStep
from spanmem.query.expr.nodes import Expr, Literal
from spanmem.query.functions.formatting import format_expr
from spanmem.query.logical.join import LEFT, RIGHT, SIDES, JoinSpec, key_type
from spanmem.query.physical.batches import positional_schema, table_of
from spanmem.query.physical.exchange import BatchExchange, by_keys, open_exchange, partitions_for
from spanmem.query.physical.join.binding import bind
from spanmem.query.physical.join.build_side import (
    CHEAP_BROADCAST_BYTES,
    expected_build_side,
    measure_sides,
)
from spanmem.query.physical.join.hash_join import HashJoin
from spanmem.query.physical.join.partitioned import join_batches
from spanmem.query.physical.join.runtime_filter import RuntimeFilter
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.query.physical.pending import AnyBatch, materialize, then
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    GlobalSize,
    TaskContext,
    gather_from_ranks,
    global_sizes,
    rename_partitioning,
)
from spanmem.runtime.runtime import Runtime
from spanmem.table import types
from spanmem.table.flat_column import FlatColumn
from spanmem.table.functions.coded import hash_keys
from spanmem.table.kernels import compute
from spanmem.table.kernels.compute import int_float
from spanmem.table.kernels.compute.operands import ScalarOp
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


class _JoinPartitioning(NamedTuple):
    """How one side is partitioned. ``keys`` are indices into the join's list of keys."""

    keys: tuple[int, ...]
    partitions: int


class KeyFilterTarget(NamedTuple):
    """A scan's column that is the key with this number on one side of the join."""

    side: int
    key: int
    scan: PlanNode
    column: str


class DistributedJoin(PlanNode):
    """Joins two inputs by partition, by broadcasting the smaller, or by shuffling.

    Where keys need a cast, each side's batches get the cast keys as further columns.
    """

    takes_pending = True

    def __init__(
        self,
        left: PlanNode,
        right: PlanNode,
        spec: JoinSpec,
        targets: Sequence[KeyFilterTarget] = (),
    ) -> None:
        sides = left.schema, right.schema
        self._spec, self._targets = spec, targets
        self._casts = [key_type(sides, names) for names in zip(*spec.keys, strict=True)]
        """For each pair of keys, the type that both are cast to, or None if they need no cast."""
        self._join = bind(spec, sides, self._casts)
        super().__init__(spec.schema(sides), left, right)

        known = self._side_partitioning(LEFT, left.partitioning)
        self._is_copartitioned = known is not None and known == self._side_partitioning(
            RIGHT, right.partitioning
        )
        if known and self._is_copartitioned:
            self.partitioning = self._output_partitioning(*known)
        waiting = left.open_scans if self._is_copartitioned else min(left.open_scans, 1)
        self.open_scans = max(left.open_scans, right.open_scans + waiting)
        self._estimate()

    def _estimate(self) -> None:
        """Guess that each row of the larger side had one partner, before any filter."""
        left, right = self.inputs
        kept, other = left, right
        if self._spec.makes_pairs:
            kept, other = sorted(self.inputs, key=_unfiltered_rows, reverse=True)
        share = other.estimated_share if self._spec.how in ("inner", "semi") else 1
        self.estimated_rows = int(share * kept.estimated_rows)
        self.estimated_share = share * kept.estimated_share

    def signature(self) -> str:
        return self.describe() + ", with nulls equal" * self._spec.nulls_equal

    def describe(self) -> str:
        pairs = (a if a == b else f"{a} = {b}" for a, b in zip(*self._spec.keys, strict=True))
        way = (
            "with no shuffle: already partitioned"
            if self._is_copartitioned
            else "by broadcast or shuffle"
        )
        residual = self._spec.residual
        where = f" where {format_expr(residual.predicate)}" if residual else ""
        on = f"on {', '.join(pairs)}" if self._casts else "of all pairs"
        return f"{self._spec.how} join {on}{where}, {way}"

    def _hashes_alike(self, side: int, key: int) -> bool:
        own = self.inputs[side].schema.field(self._spec.keys[side][key]).type
        return types.hashed_as(own) == types.hashed_as(self._casts[key] or own)

    def _side_partitioning(
        self, side: int, partitioning: Partitioning | None
    ) -> _JoinPartitioning | None:
        """Express a side's partitioning by the join's keys, or return None if it is of no use."""
        names = self._spec.keys[side]
        if partitioning is None or not set(partitioning.keys) <= set(names):
            return None
        keys = tuple(map(names.index, partitioning.keys))
        alike = all(self._hashes_alike(side, key) for key in keys)
        return _JoinPartitioning(keys, partitioning.partitions) if alike else None

    def _output_names(self, side: int) -> dict[str, str]:
        """Map a side's columns to their new names, unless rows without that side make them null."""
        outputs, whole = self._spec.outputs, not self._spec.keeps_unmatched(1 - side)
        kept = (output for output in outputs if whole or output.is_shared)
        return {old: output.name for output in kept if (old := output.sources[side]) is not None}

    def _output_partitioning(self, keys: Sequence[int], partitions: int) -> Partitioning | None:
        """Return the result's partitioning, when both sides are partitioned on these keys."""
        for side in (LEFT, RIGHT):
            own = Partitioning(tuple(self._spec.keys[side][key] for key in keys), partitions)
            alike = all(self._hashes_alike(side, key) for key in keys)
            if keys and alike and (found := rename_partitioning(own, self._output_names(side))):
                return found
        return None

    def _prepared(self, side: int, batch: RecordBatch) -> RecordBatch:
        """Append the cast keys to a batch, or a constant key if the join has none."""
        runtime, schema, added = batch.runtime, self.inputs[side].schema, []
        for name, cast in zip(self._spec.keys[side], self._casts, strict=True):
            if cast:
                added.append(
                    self._cast(name, batch.column(schema.get_field_index(name)), cast, runtime)
                )
        if not self._casts:
            added.append(compute.nulls(runtime, pa.int8(), batch.rows).with_mask(None))
        return RecordBatch.from_columns(runtime, batch.rows, [batch, *added]) if added else batch

    def _prepared_lazily(self, task: TaskContext, side: int, batch: AnyBatch) -> Iterator[AnyBatch]:
        """Do as `_prepared` does, but leave a batch pending unless its keys need a cast."""

        def interpret(rows: RecordBatch) -> Iterator[RecordBatch]:
            yield self._prepared(side, rows)

        has_keys = bool(self._spec.keys[side])
        if has_keys and not any(self._casts):
            return iter([batch])
        if has_keys or not task.generates_code:
            return (self._prepared(side, rows) for rows in materialize(batch))
        schema = self.inputs[side].schema
        outputs: list[int | Expr] = [*range(len(schema)), Literal(pa.scalar(0, pa.int8()))]
        return then(batch, ProjectStep(interpret, schema, outputs))

    def _cast(self, name: str, key: FlatColumn, type: pa.DataType, runtime: Runtime) -> FlatColumn:
        """Cast a key. A value that the other side's type cannot hold matches nothing, like null."""
        rounds = int_float.rounds(runtime, key) if int_float.may_round(key.type, type) else None
        if not (rounds and int_float.any_true(runtime, rounds)):
            with contextlib.suppress(OverflowError):
                return compute.cast(runtime, key, type) or key
        if self._spec.nulls_equal or any(output.is_shared for output in self._spec.outputs):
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

    def _all_prepared(self, side: int, batches: Iterable[RecordBatch]) -> list[RecordBatch]:
        return [self._prepared(side, batch) for batch in batches]

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        # All ranks start the sides that make collective calls, and in the same order.
        estimates = [node.estimated_rows for node in self.inputs]
        for node, stream in zip(self.inputs, streams, strict=True):
            if ctx.size > 1 and not node.all_local:
                await stream.open()
        first = expected_build_side(estimates)
        streams[first].start()
        if task.scans_may_overlap:
            streams[1 - first].start()

        # Sides that are partitioned alike are joined where they are.
        target = self._side_partitioning(first, await streams[first].open())
        if target and target == self._side_partitioning(1 - first, await streams[1 - first].open()):
            self.notes[:] = ["no shuffle"]
            await self._by_partition(ctx, task, streams, sink, target, [None, None])
            return

        # Otherwise read the smaller side whole, and broadcast a side if it fits and that is cheap.
        sizes = await measure_sides(ctx, task, streams, estimates)
        small = min(
            (LEFT, RIGHT),
            key=lambda side: (not sizes[side].is_complete, sizes[side].budgets_filled, -side),
        )
        if not sizes[small].is_complete:
            await streams[small].open()
            await streams[small].read_all()
            sizes = await global_sizes(ctx, task, [stream.size for stream in streams])
        for side in (small, 1 - small):
            own, other = sizes[side], sizes[1 - side]
            may_broadcast = ctx.size == 1 or not self._spec.must_know_matches(side)
            sent_bytes = own.nbytes * (ctx.size - 1)
            cheap = sent_bytes <= other.nbytes + CHEAP_BROADCAST_BYTES or not other.is_complete
            if own.is_complete and own.budgets_filled <= 1 and may_broadcast and cheap:
                self.notes[:] = [f"broadcast the {SIDES[side]} side"]
                await self._broadcast(ctx, task, streams, sink, side)
                return

        await self._shuffle(ctx, task, streams, sink, sizes, small)

    async def _shuffle(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
        sizes: list[GlobalSize],
        small: int,
    ) -> None:
        """Partition both sides alike, keeping one's partitioning if it has any, and join them."""
        known_partitionings = [
            self._side_partitioning(side, await stream.open())
            for side, stream in enumerate(streams)
        ]
        keys = tuple(range(len(self._join.keys[LEFT])))
        fresh = _JoinPartitioning(
            keys,
            partitions_for(sizes[small].budgets_filled, sizes[small].operator_budget, ctx.size),
        )
        target = known_partitionings[1 - small] or known_partitionings[small] or fresh
        moved = [side for side in (small, 1 - small) if known_partitionings[side] != target]
        named = " and ".join(SIDES[side] for side in moved)
        self.notes[:] = [f"shuffled {named} into {target.partitions}"]
        runtime_filter = None
        if 1 - small in moved and not self._spec.keeps_unmatched(1 - small):
            other = sizes[1 - small]
            if not other.is_complete or other.rows >= 2 * sizes[small].rows:
                runtime_filter = await self._build_runtime_filter(
                    ctx, task, streams[small], small, sizes[small]
                )
        async with contextlib.AsyncExitStack() as stack:
            exchanges: list[BatchExchange | None] = [None, None]
            for side in moved:
                indices = tuple(self._join.keys[side][key] for key in target.keys)
                schema = positional_schema(self._join.types[side])
                opening = open_exchange(ctx, task, target.partitions, schema, by_keys(indices))
                exchanges[side] = exchange = await stack.enter_async_context(opening)
                await self._shuffle_side(
                    task, streams[side], side, exchange, None if side == small else runtime_filter
                )
            if runtime_filter:
                self.notes.append(
                    f"after a Bloom filter dropped {runtime_filter.dropped:,} rows here"
                )
            del runtime_filter
            await self._by_partition(ctx, task, streams, sink, target, exchanges)

    async def _build_runtime_filter(
        self, ctx: Context, task: TaskContext, stream: BatchStream, side: int, size: GlobalSize
    ) -> RuntimeFilter | None:
        keys = self._join.keys[side]
        key_columns = (
            hash_keys(self._prepared(side, item.batch), keys) for item in stream.buffered
        )
        return await RuntimeFilter.of(ctx, task, key_columns, size.rows, size.operator_budget)

    async def _shuffle_side(
        self,
        task: TaskContext,
        stream: BatchStream,
        side: int,
        to: BatchExchange,
        runtime_filter: RuntimeFilter | None,
    ) -> None:
        def prepare(batch: AnyBatch) -> Iterator[RecordBatch]:
            keys = self._join.keys[side]
            for rows in self._all_prepared(side, materialize(batch)):
                yield runtime_filter.apply(rows, keys) if runtime_filter else rows

        await task.map_in_order(
            stream.put_back(), prepare, lambda part, batch: task.compute(to.insert, batch)
        )
        await to.finish()

    async def _broadcast(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
        side: int,
    ) -> None:
        """Send one side to every rank as the build side, and probe it with the other."""
        table = table_of(self.inputs[side].schema, streams[side].take_buffered(), task.runtime)
        if ctx.size > 1:
            table = await task.compute(_compact, table)
        batches = [
            batch
            for theirs in await gather_from_ranks(ctx, table)
            for batch in theirs.record_batches()
        ]
        del table
        batches = await task.compute(self._all_prepared, side, batches)
        hash_join = await task.compute(HashJoin, task, self._join, side, batches)
        self._publish_key_filters(task, 1 - side, hash_join)
        await streams[1 - side].open()
        sends_unpaired_last = self._spec.must_know_matches(side)
        partitioning = None
        if not sends_unpaired_last:
            partitioning = rename_partitioning(
                streams[1 - side].partitioning, self._output_names(1 - side)
            )
        sink.send_metadata(partitioning)

        def probe(batch: AnyBatch) -> Iterator[AnyBatch]:
            for prepared in self._prepared_lazily(task, 1 - side, batch):
                yield from hash_join.probe(prepared)

        await task.map_in_order(
            streams[1 - side].put_back(),
            probe,
            lambda part, batch: sink.send((part if partitioning else 0, batch)),
        )
        if sends_unpaired_last:
            await task.send(hash_join.unpaired_build_rows(), sink)

    def _publish_key_filters(self, task: TaskContext, probe_side: int, built: HashJoin) -> None:
        """Tell the scans of the probe side which keys the build side has."""
        is_filtered = self.inputs[1 - probe_side].estimated_share < 1
        filters: dict[int, KeyFilter | None] = {}
        for side, key, scan, column in self._targets:
            if side != probe_side:
                continue
            if key not in filters:
                filters[key] = built.key_filter(key, column, is_filtered)
            if found := filters[key]:
                task.key_filters[scan].append(replace(found, column=column))

    async def _by_partition(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
        target: _JoinPartitioning,
        exchanges: list[BatchExchange | None],
    ) -> None:
        """Join this rank's partitions in turn. A side with no exchange is partitioned already."""
        keys, count = target
        partitioning = self._output_partitioning(keys if self._casts else (), count)
        sink.send_metadata(partitioning)
        first = -(-ctx.rank * count // ctx.size)
        end = -(-(ctx.rank + 1) * count // ctx.size)
        for part in range(first, end):
            sides = [
                await exchange.take(part)
                if exchange
                else await task.compute(self._all_prepared, side, await streams[side].take(part))
                for side, exchange in enumerate(exchanges)
            ]
            await task.send(
                join_batches(ctx, task, self._join, sides), sink, part if partitioning else 0
            )


def _unfiltered_rows(node: PlanNode) -> float:
    return node.estimated_rows / max(node.estimated_share, 1e-9)


def _compact(table: Table) -> Table:
    batches = [compact(batch) for batch in table.record_batches()]
    return table_of(table.schema, batches, table.runtime)
