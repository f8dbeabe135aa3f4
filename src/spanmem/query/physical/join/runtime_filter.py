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
from spanmem.table.functions.coded import hash_keys
from spanmem.table.kernels.hashtable import bloom
from spanmem.table.record_batch import RecordBatch

_MAX_FILTER_BYTES = 32 << 20  # so that the filter stays in the processor's cache
_GOOD_BITS, _MIN_BITS = 16, 6  # for each key; about 0.5% and 8% of other keys then pass
_MIN_DROPPED_SHARE = 0.2
_BATCHES_TO_SKIP = 7
"""How many batches pass untested after one that lost less than `_MIN_DROPPED_SHARE` of its rows."""


class RuntimeFilter:
    """A Bloom filter of the build side's keys, applied to the probe side before its shuffle."""

    def __init__(self, words: Buffer) -> None:
        self._words, self._lock = words, threading.Lock()
        self.dropped = 0
        self._skips_left = 0

    @classmethod
    async def of(
        cls,
        ctx: Context,
        task: TaskContext,
        keys: Iterable[Sequence[FlatColumn]],
        rows: int,
        budget: int,
    ) -> "RuntimeFilter | None":
        """Build the filter, or return None if it could not hold ``rows`` keys and fit the cache.

        All ranks call this, and ``rows`` counts the keys of all.
        """
        nbytes = min(rows * _GOOD_BITS // 8 + 8, _MAX_FILTER_BYTES, budget // 2)
        if 8 * nbytes < rows * _MIN_BITS:
            return None

        def fill() -> Array:
            words = bloom.empty(task.runtime, nbytes // 8)
            for key_columns in keys:
                bloom.add(task.runtime, words, key_columns)
            return words

        words = await task.compute(fill)
        if ctx.size > 1:
            words = await all_reduce_async(words, operator.ior, ctx)
        return cls(await task.compute(buffer_access.copy_in, task.runtime, words.view("u1")))

    def apply(self, batch: RecordBatch, keys: Sequence[int]) -> RecordBatch:
        """Drop the rows that cannot match. After a batch that loses few, some pass untested."""
        with self._lock:
            if self._skips_left > 0:
                self._skips_left -= 1
                return batch
        kept = batch.filter(bloom.may_have(batch.runtime, self._words, hash_keys(batch, keys)))
        dropped_few = kept.rows > (1 - _MIN_DROPPED_SHARE) * batch.rows
        with self._lock:
            self.dropped += batch.rows - kept.rows
            self._skips_left = _BATCHES_TO_SKIP if dropped_few else 0
        return kept
