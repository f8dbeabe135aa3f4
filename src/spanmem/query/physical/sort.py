"""The distributed sort: a range shuffle, and then an out-of-core sort on each rank."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from spanmem.context import Context
from spanmem.query.physical.batches import drain, positional_schema, size_of, table_of
from spanmem.query.physical.exchange import (
    FAN_OUT,
    Router,
    open_exchange,
    partitions_for,
    split_locally,
)
from spanmem.query.physical.plan import PlanNode, column_indices
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    TaskContext,
    gather_from_ranks,
    global_sizes,
)
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import coded, ordered
from spanmem.table.kernels.sort import sort_order
from spanmem.table.layout import physical_layout_of
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch

_SAMPLES_A_RANGE = 64
_DIRECTIONS = {1: "", -1: " descending", 2: " nulls first", -2: " descending nulls first"}


class OrderingNode(PlanNode):
    """The base of the nodes that order rows by the columns ``by``, each with its `sign_of`."""

    def __init__(self, source: PlanNode, by: Sequence[str], signs: Sequence[int]) -> None:
        super().__init__(source.schema, source)
        self.by, self.signs, self._keys = by, signs, column_indices(source.schema, by)

    def _describe_keys(self) -> str:
        pairs = zip(self.by, self.signs, strict=True)
        return ", ".join(name + _DIRECTIONS[sign] for name, sign in pairs)

    def _sample(
        self, batches: Sequence[RecordBatch], wanted: float, budget: int
    ) -> list[RecordBatch]:
        """Sample the keys of about ``wanted`` rows: at least one, and at most half the budget."""
        rng, rows = np.random.default_rng(0), np.array([batch.rows for batch in batches])
        key_bytes = sum(batch.select(self._keys).nbytes for batch in batches)
        count = max(round(min(wanted, rows.sum() * budget / 2 / max(key_bytes, 1))), 1)
        samples = []
        for batch, own in zip(batches, rng.multinomial(count, rows / rows.sum()), strict=True):
            if own:
                picked = rng.integers(0, batch.rows, own, np.int32)
                keys = batch.select(self._keys).take(
                    FlatColumn.from_array(batch.runtime, picked, INT32)
                )
                key_columns = [ordered.sort_key(keys, key) for key in range(len(self._keys))]
                samples.append(RecordBatch.from_columns(batch.runtime, own, key_columns))
        return samples

    def _router(self, samples: list[RecordBatch], ranges: int, *, ties: bool) -> Router:
        """Return a router into ``ranges`` even ranges, whose bounds come from the samples."""
        sample, keys = concatenate(samples), range(len(self._keys))
        runtime = sample.runtime
        in_order = sample.take(sort_order(runtime, sample.columns(keys), self.signs))
        indices = (np.arange(1, ranges) * sample.rows // ranges).astype(np.int32)
        bounds = in_order.take(FlatColumn.from_array(runtime, indices, INT32)).columns(keys)
        return lambda batch: coded.locate_rows(batch, self._keys, bounds, self.signs, ties=ties)

    def _sorted(
        self, ctx: Context, task: TaskContext, batches: list[RecordBatch]
    ) -> Iterator[RecordBatch]:
        """Take the batches out of the list, and yield their rows in order.

        Rows that do not fit the budget are split into ranges. Those that equal a bound need no
        sorting, so each split makes headway however often a key repeats.
        """
        if not batches:
            return
        batches[:] = ordered.unified(batches, self._keys)
        size = size_of(batches)
        if task.fits(*size):
            whole = concatenate(list(drain(batches)))
            order = sort_order(task.runtime, coded.sort_keys(whole, self._keys), self.signs)
            yield from whole.take(order).slices()
            return
        ranges = min(partitions_for(task.budgets_filled(*size), task.operator_budget), FAN_OUT // 2)
        samples = self._sample(batches, ranges * _SAMPLES_A_RANGE, task.operator_budget)
        router = self._router(samples, ranges, ties=True)
        for index, part in enumerate(split_locally(ctx, task, batches, 2 * ranges - 1, router)):
            yield from drain(part) if index % 2 else self._sorted(ctx, task, part)


class RangeSort(OrderingNode):
    """Sorts the rows of all ranks, so that rank order is sort order."""

    def describe(self) -> str:
        return f"sort by {self._describe_keys()}, as a range shuffle"

    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None:
        await streams[0].open()
        await streams[0].read_all()
        batches, own = streams[0].take_buffered(), streams[0].rows
        (total,) = await global_sizes(ctx, task, [streams[0].size])
        if ctx.size == 1 or not total.rows:
            sink.send_metadata(None)
            await task.send(self._sorted(ctx, task, batches), sink)
            return
        batches = await self._unified_across_ranks(ctx, task, batches)
        ranges = partitions_for(total.budgets_filled, total.operator_budget, ctx.size)
        share = own / total.rows
        wanted = share * max(ranges * _SAMPLES_A_RANGE, 1024)
        samples = batches and await task.compute(
            self._sample, batches, wanted, int(share * total.operator_budget)
        )
        schema = positional_schema(
            [ordered.sort_key_type(self.schema[key].type) for key in self._keys]
        )
        table = table_of(
            schema, [await task.compute(concatenate, samples)] if samples else [], task.runtime
        )
        samples = [
            batch
            for theirs in await gather_from_ranks(ctx, table)
            for batch in theirs.record_batches()
        ]
        router = await task.compute(lambda: self._router(samples, ranges, ties=False))
        async with open_exchange(ctx, task, ranges, self.schema, router) as exchange:
            await exchange.finish(batches)
            sink.send_metadata(None)
            for part in exchange.shuffler.local_partitions:
                await task.send(self._sorted(ctx, task, await exchange.take(part)), sink)

    async def _unified_across_ranks(
        self, ctx: Context, task: TaskContext, batches: list[RecordBatch]
    ) -> list[RecordBatch]:
        """Give each ordered dictionary the same categories, and so the same codes, on all ranks."""
        indices = ordered.ordered_columns(physical_layout_of(self.schema.types))
        if not indices:
            return batches

        def fetch() -> list[list[pa.Array]]:
            return [list(ordered.dictionaries_of(batches, index).values()) for index in indices]

        by_column = zip(*await gather_from_ranks(ctx, await task.compute(fetch)), strict=True)
        everyones = {
            index: [dictionary for theirs in by_rank for dictionary in theirs]
            for index, by_rank in zip(indices, by_column, strict=True)
        }
        return await task.compute(ordered.unified, batches, self._keys, everyones)
