"""A Bloom filter of all ranks' keys, which spares a shuffle the rows that will match nothing."""

import operator
import threading
from collections.abc import Iterable, Sequence

from spanmem.collectives.reduction import all_reduce_async
from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.memory.buffer import Buffer
from spanmem.query.physical.task_context import TaskContext
from spanmem.runtime import buffer_access
from spanmem.table.flat_column import FlatColumn
from spanmem.table.kernels.hashtable import bloom
from spanmem.table.record_batch import RecordBatch

_CACHED_BYTES = 32 << 20
_GOOD_BITS, _LEAST_BITS = 16, 6  # for each key; about 0.5% and 8% of other keys then pass
_WORTH_DROPPING = 0.2
_RESTS = 7


class RuntimeFilter:
    def __init__(self, words: Buffer) -> None:
        self._words, self._lock = words, threading.Lock()
        self.dropped = self._resting = 0

    @classmethod
    async def of(
        cls,
        ctx: Context,
        run: TaskContext,
        keys: Iterable[Sequence[FlatColumn]],
        rows: int,
        room: int,
    ) -> "RuntimeFilter | None":
        """None if ``rows``, of all ranks, are too many for a filter that fits the cache."""
        nbytes = min(rows * _GOOD_BITS // 8 + 8, _CACHED_BYTES, room // 2)
        if 8 * nbytes < rows * _LEAST_BITS:
            return None

        def fill() -> Array:
            words = bloom.empty(run.runtime, nbytes // 8)
            for vectors in keys:
                bloom.add(run.runtime, words, vectors)
            return words

        words = await run.compute(fill)
        if ctx.size > 1:
            words = await all_reduce_async(words, operator.ior, ctx)
        return cls(await run.compute(buffer_access.copy_in, run.runtime, words.view("u1")))

    def apply(self, frame: RecordBatch, keys: Sequence[int]) -> RecordBatch:
        """After a frame that it hardly thins, it lets the next few pass untested."""
        with self._lock:
            self._resting -= (resting := self._resting > 0)
        if resting:
            return frame
        kept = frame.filter(bloom.may_have(frame.runtime, self._words, frame.columns(keys)))
        with self._lock:
            self.dropped += frame.rows - kept.rows
            self._resting = _RESTS * (kept.rows > (1 - _WORTH_DROPPING) * frame.rows)
        return kept
