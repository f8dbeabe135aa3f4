"""A Bloom filter of all ranks' keys, which spares a shuffle the rows that will match nothing."""

import operator
import threading
from collections.abc import Iterable, Sequence

from spanmem.collectives.reduction import all_reduce_async
from spanmem.context import Context
from spanmem.dataset.flow import Run
from spanmem.device.arrays import Array
from spanmem.memory import access
from spanmem.memory.buffer import Buffer
from spanmem.table.frame import Frame
from spanmem.table.hashtable import bloom
from spanmem.table.vector import Vector

_CACHED_BYTES = 32 << 20
_GOOD_BITS, _LEAST_BITS = 16, 6  # for each key; about 0.5% and 8% of other keys then pass
_WORTH_DROPPING = 0.2
_RESTS = 7


class Sieve:
    def __init__(self, words: Buffer) -> None:
        self._words, self._lock = words, threading.Lock()
        self.dropped = self._resting = 0

    @classmethod
    async def of(
        cls, ctx: Context, run: Run, keys: Iterable[Sequence[Vector]], rows: int, room: int
    ) -> "Sieve | None":
        """None if ``rows``, of all ranks, are too many for a filter that fits the cache."""
        nbytes = min(rows * _GOOD_BITS // 8 + 8, _CACHED_BYTES, room // 2)
        if 8 * nbytes < rows * _LEAST_BITS:
            return None

        def fill() -> Array:
            words = bloom.empty(run.memory, nbytes // 8)
            for vectors in keys:
                bloom.add(run.memory, words, vectors)
            return words

        words = await run.do(fill)
        if ctx.size > 1:
            words = await all_reduce_async(words, operator.ior, ctx)
        return cls(await run.do(access.copy_in, run.memory, words.view("u1")))

    def sift(self, frame: Frame, keys: Sequence[int]) -> Frame:
        """After a frame that it hardly thins, it lets the next few pass untested."""
        with self._lock:
            self._resting -= (resting := self._resting > 0)
        if resting:
            return frame
        kept = frame.filter(bloom.may_have(frame.memory, self._words, frame.vectors(keys)))
        with self._lock:
            self.dropped += frame.rows - kept.rows
            self._resting = _RESTS * (kept.rows > (1 - _WORTH_DROPPING) * frame.rows)
        return kept
