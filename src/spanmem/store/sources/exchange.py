"""Sends each distinct id to the rank that owns its row, and brings rows back."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.runtime.scalars import upload_words
from spanmem.store.kernels.dedup import DedupedIds, OwnerMap
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import RowChunk, StridedRows, copy, move, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update import update
from spanmem.store.kernels.update.structs import IndexedRows
from spanmem.store.sources.base import RowByteRange, RowSource


class IdExchange:
    """One all-to-all of distinct ids, which may carry rows there, or bring rows back.

    All ranks make one, call `send`, and then all or none call `reply`. The ids that a rank owns
    itself are not sent, only copied.
    """

    def __init__(
        self, ctx: Context, scratch: ScratchSpace, ids: DedupedIds, owners: OwnerMap
    ) -> None:
        self._ctx = ctx
        self._scratch = scratch
        self._own_ids = ids
        self._outgoing = ids.by_rank(owners)
        self._received_starts: list[int] = []
        self.received_count = 0
        """The number of ids that `send` brought to this rank."""
        self.received_ids = 0
        """Their address. They are in order of the ranks that sent them, and may repeat."""

    def representative_rows(self, rows: StridedRows) -> StridedRows:
        """From a row for each item, return those of the representatives, ready to `send`."""
        count = self._outgoing.starts[-1]
        chosen = scratch_rows(self._scratch, count, rows.stride)
        items = self._outgoing.representatives
        move(self._scratch, count, rows, chosen, rows.stride, source_ids=items, fill=True)
        return chosen

    def summed_rows(self, rows: StridedRows, row_type: RowType) -> StridedRows:
        """From a row for each item, return each id's sum as `RowType.for_sums`, ready to `send`."""
        count = self._outgoing.starts[-1]
        sum_type = row_type.for_sums()
        zeros = self._scratch.take_zeros(count * sum_type.nbytes)
        sums = StridedRows.packed(zeros, width=sum_type.nbytes, count=count)
        targets = IndexedRows(rows=sums, ids=self._outgoing.inverse)
        update(self._scratch, self._own_ids, rows, row_type, targets, sum_type)
        return sums

    def send(self, *payloads: StridedRows) -> list[StridedRows]:
        """Send the ids, each with its row of each payload, and return the payloads that came."""
        scratch = self._scratch
        starts = self._outgoing.starts
        columns = [StridedRows.packed(self._outgoing.ids, width=8, count=starts[-1]), *payloads]
        received = self._all_to_all(columns, starts)

        counts = [0] * self._ctx.size
        for rank, parts in received.items():
            counts[rank] = parts[0].nbytes // 8
        self._received_starts = [0, *accumulate(counts)]
        self.received_count = self._received_starts[-1]

        joined = [scratch_rows(scratch, self.received_count, each.stride) for each in columns]
        for rank, parts in received.items():
            for column, part in zip(joined, parts, strict=True):
                target = column.origin + self._received_starts[rank] * column.stride
                copy(scratch, target, scratch.adopt(part), part.nbytes)
        self.received_ids = joined[0].origin
        return joined[1:]

    def reply(
        self, replies: Sequence[StridedRows], outs: Sequence[StridedRows], *, fill: bool = True
    ) -> None:
        """Send packed rows for the ``received_ids`` back, and put those that come in ``outs``.

        Each of ``outs`` gets a row for each item. An absent id gives zeros only if ``fill``.
        """
        scratch = self._scratch
        starts = self._outgoing.starts
        received = self._all_to_all(replies, self._received_starts)
        for column, (reply, out) in enumerate(zip(replies, outs, strict=True)):
            # Each rank's rows are read where they arrived, as one chunk.
            width = reply.stride
            chunks = [
                RowChunk.at(scratch.adopt(received[rank][column]), first=starts[rank], stride=width)
                for rank in sorted(received)
            ]
            rows = StridedRows(
                origin=0,
                stride=width,
                first=0,
                length=starts[-1],
                chunks=upload_words(scratch, chunks) if chunks else 0,
                chunk_count=len(chunks),
            )
            inverse = self._outgoing.inverse
            move(scratch, self._own_ids.count, rows, out, width, source_ids=inverse, fill=fill)

    def _all_to_all(
        self, columns: Sequence[StridedRows], starts: list[int]
    ) -> dict[int, list[Any]]:
        """Send rank r the packed rows from ``starts[r]`` to the next, and return the bytes got."""
        parts = {}
        for rank, (start, stop) in enumerate(pairwise(starts)):
            if stop > start:
                parts[rank] = [self._bytes_of(column, start, stop) for column in columns]
        own = parts.pop(self._ctx.rank, None)
        received = all_to_all(parts, self._ctx)
        if own:
            return received | {self._ctx.rank: own}
        return received

    def _bytes_of(self, rows: StridedRows, start: int, stop: int) -> Any:
        return self._scratch.view(rows.origin + start * rows.stride, (stop - start) * rows.stride)


class RemoteRowSource:
    """A `RowSource` that all ranks read together.

    Each rank sends its ids to the ranks that ``owners`` names, which read their ``inner`` sources.
    """

    direct = None

    def __init__(self, ctx: Context, owners: OwnerMap, inner: RowSource) -> None:
        self._ctx = ctx
        self._owners = owners
        self._inner = inner

    def read(
        self,
        scratch: ScratchSpace,
        count: int,
        ids: int,
        out: StridedRows,
        byte_range: RowByteRange,
        *,
        fill: bool = True,
    ) -> None:
        exchange = IdExchange(self._ctx, scratch, DedupedIds(scratch, count, ids), self._owners)
        exchange.send()
        asked = exchange.received_count
        reply = scratch_rows(scratch, asked, byte_range.width)
        self._inner.read(scratch, asked, exchange.received_ids, reply, byte_range, fill=False)
        exchange.reply([reply], [out], fill=fill)

    def write(
        self, scratch: ScratchSpace, count: int, ids: int, rows: StridedRows, row_ids: int = 0
    ) -> None:
        raise AssertionError("writes go straight to the owner's shard")
