"""Takes each distinct id to the rank that has its row, and brings rows back."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.runtime.scalars import upload_words
from spanmem.store.kernels.dedup import DedupedIds, OwnerMap
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import StridedRows, chunk_table, copy, move, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import update
from spanmem.store.sources.local import RowByteRange, RowSource


class IdExchange:
    """All ranks make one, and call `send` and perhaps `answer`, together.

    After `send`, ``count`` and ``ids`` are what came, by source. A rank's own part is never sent.
    """

    def __init__(
        self, ctx: Context, step: ScratchSpace, repeats: DedupedIds, owners: OwnerMap
    ) -> None:
        self._ctx, self._step, self._repeats = ctx, step, repeats
        self._out = repeats.by_rank(owners)
        self._starts: list[int] = []
        self.count = self.ids = 0

    def leading(self, rows: StridedRows) -> StridedRows:
        """Of a row for each item, those of the leaders, ready to send."""
        count = self._out.starts[-1]
        chosen = scratch_rows(self._step, count, rows.stride)
        move(self._step, count, (rows, self._out.items), (chosen, 0), rows.stride, fill=True)
        return chosen

    def summed(self, rows: StridedRows, form: RowType) -> StridedRows:
        """Of a row for each item, the sums for each id, in the form `for_sums`."""
        count, sums = self._out.starts[-1], form.for_sums()
        zeros = StridedRows(self._step.take_zeros(count * sums.nbytes), sums.nbytes, 0, count)
        update(self._step, self._repeats, (rows, form), ((zeros, self._out.places), sums))
        return zeros

    def send(self, *loads: StridedRows) -> list[StridedRows]:
        """Gives the loads that came, a row for each of ``ids``."""
        step, starts = self._step, self._out.starts
        columns = [StridedRows(self._out.distinct, 8, 0, starts[-1]), *loads]
        came = self._trade(columns, starts)
        sizes = [came[rank][0].nbytes // 8 if rank in came else 0 for rank in range(self._ctx.size)]
        self._starts = [0, *accumulate(sizes)]
        self.count = self._starts[-1]
        joined = [scratch_rows(step, self.count, column.stride) for column in columns]
        for rank, parts in came.items():
            for whole, part in zip(joined, parts, strict=True):
                target = whole.origin + self._starts[rank] * whole.stride
                copy(step, target, step.adopt(part), part.nbytes)
        self.ids = joined[0].origin
        return joined[1:]

    def answer(
        self, replies: Sequence[StridedRows], outs: Sequence[StridedRows], *, fill: bool = True
    ) -> None:
        """From packed rows for ``ids``, fill in those of the items that this rank asked for."""
        step, starts = self._step, self._out.starts
        came = self._trade(replies, self._starts)
        for k, (reply, out) in enumerate(zip(replies, outs, strict=True)):
            pieces = [(starts[rank], step.adopt(came[rank][k])) for rank in sorted(came)]
            table = upload_words(step, chunk_table(pieces, reply.stride)) if pieces else 0
            rows = StridedRows(0, reply.stride, 0, starts[-1], table, len(pieces))
            count = self._repeats.count
            move(step, count, (rows, self._out.places), (out, 0), reply.stride, fill=fill)

    def _trade(self, columns: Sequence[StridedRows], starts: list[int]) -> dict[int, list[Any]]:
        parts = {
            rank: [self._step.view(c.origin + a * c.stride, (b - a) * c.stride) for c in columns]
            for rank, (a, b) in enumerate(pairwise(starts))
            if b > a
        }
        own = parts.pop(self._ctx.rank, None)
        came = all_to_all(parts, self._ctx)
        return came | {self._ctx.rank: own} if own else came


class RemoteRowSource:
    """A `RowSource` that all ranks read together: each asks those that ``owners`` names, and they
    read from their own ``inner`` one.
    """

    direct = None

    def __init__(self, ctx: Context, owners: OwnerMap, inner: RowSource) -> None:
        self._ctx, self._owners, self._inner = ctx, owners, inner

    def read(
        self,
        step: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        span: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        route = IdExchange(self._ctx, step, DedupedIds(step, count, ids), self._owners)
        route.send()
        reply = scratch_rows(step, route.count, span.width)
        self._inner.read(step, route.count, route.ids, reply, span, fill=False)
        route.answer([reply], [out], fill=fill)

    def write(
        self, step: ScratchSpace, count: int, ids: int, rows: StridedRows, picks: int = 0
    ) -> None:
        raise AssertionError("writes go straight to the owner's shard")
