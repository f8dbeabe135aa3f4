"""Fetches parts of a file from an object store in a few large, concurrent requests.

The bytes wait in spillable buffers. So the number of requests does not depend on how many small
reads a decoder makes, and what is fetched may be larger than the budget.
"""

import io
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.io.filesystems.paths import InputFile
from spanmem.memory.buffer import Buffer, Tier
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work, run_operator
from spanmem.table.layout import Ints
from spanmem.threads import ThreadPool

# A gap of this size takes less time to download than another request takes to start.
_MAX_GAP_BYTES = 256 << 10
_MIN_REQUEST_BYTES = 256 << 10
_MAX_REQUEST_BYTES = 32 << 20
_MAX_REQUESTS = 32

Range = tuple[int, int]
"""A start and an end in a file."""


@dataclass(frozen=True)
class _FetchedRange:
    """The bytes of a file from ``start`` to ``end``, in a spillable buffer."""

    start: int
    end: int
    buffer: Buffer


def merge_ranges(starts: Ints, ends: Ints, max_gap_bytes: int) -> tuple[Ints, Ints]:
    """Return the starts and ends of sorted runs that cover one range or more, and small gaps."""
    order = starts.argsort()
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    has_gap = starts[1:] > ends[:-1] + max_gap_bytes
    return starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]


def coalesce(starts: Ints, ends: Ints, max_bytes: int) -> list[Range]:
    """Return ranges of at most ``max_bytes`` that cover these, and small gaps between them."""
    run_starts, run_ends = merge_ranges(starts, ends, _MAX_GAP_BYTES)
    requests: list[Range] = []
    for start, end in zip(run_starts.tolist(), run_ends.tolist(), strict=True):
        count = -(-(end - start) // max_bytes)
        bounds = [start + (end - start) * index // count for index in range(count)]
        requests += pairwise([*bounds, end])
    return requests


class RangeFetcher:
    """Makes the requests of one reader. Those in flight hold about ``allowance`` host bytes."""

    def __init__(self, runtime: Runtime, allowance: int, max_file_bytes: int) -> None:
        self._runtime = runtime
        self._request_bytes = min(max(allowance // 2, _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
        affordable = allowance // min(self._request_bytes, max_file_bytes)
        self.concurrency = min(max(affordable, 2), _MAX_REQUESTS)
        self._pool = ThreadPool("fetch", self.concurrency)

    def fetch(
        self, file: InputFile, opened: pa.NativeFile, starts: Ints, ends: Ints
    ) -> "FetchedFile":
        """Return a file of the same size as ``opened``, in which only these ranges can be read."""
        requests = coalesce(starts, ends, self._request_bytes)
        # A file that is implemented in Python serves one read at a time.
        is_serial = isinstance(opened, pa.PythonFile) or _is_on_python_filesystem(file)
        shared = None if is_serial else opened
        futures = [self._pool.submit(self._request, file, shared, *request) for request in requests]
        try:
            fetched = [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
            wait(futures)
        return FetchedFile(self._runtime, fetched, file.size)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _request(
        self, file: InputFile, shared: pa.NativeFile | None, start: int, end: int
    ) -> _FetchedRange:
        """Download one range, through the ``shared`` handle or else through one of its own."""

        def operation(work: Work) -> _FetchedRange:
            block = work.allocate(end - start, Tier.HOST)
            target = arrays.view(block.address, end - start)
            if source.get_stream(start, end - start).readinto(target) != end - start:
                raise file.changed()
            return _FetchedRange(start, end, work.make_spillable(block, Tier.HOST))

        with file.open() if shared is None else nullcontext(shared) as source:
            return run_operator(self._runtime, operation)


def _is_on_python_filesystem(file: InputFile) -> bool:
    return file.place.system is not None and file.place.system.type_name.startswith("py::")


class FetchedFile(io.RawIOBase):
    """A file that reads from fetched ranges, in whichever tier they lie. A read stops at a gap."""

    def __init__(self, runtime: Runtime, ranges: Sequence[_FetchedRange], size: int) -> None:
        self._runtime = runtime
        self._ranges = ranges
        self._size = size
        self._starts = [fetched.start for fetched in ranges]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> pa.Buffer:
        """Return one of Arrow's buffers, which Arrow takes with no copy."""
        size = max(min(size, self._size - self._position), 0)
        data = pa.allocate_buffer(size)
        filled = self._fill(self._position, np.frombuffer(data, np.uint8))
        self._position += filled
        return data[:filled]

    def read_ranges(self, positions: Ints, targets: Ints, sizes: Ints) -> None:
        """Copy bytes that have been fetched, as a `RangeReader` does."""
        for position, target, nbytes in np.stack([positions, targets, sizes], axis=1).tolist():
            if self._fill(position, arrays.view(target, nbytes)) < nbytes:
                raise pa.ArrowInvalid("a page lies outside its column")

    def start_reading(self, positions: Ints, targets: Ints, sizes: Ints) -> Callable[[], None]:
        self.read_ranges(positions, targets, sizes)
        return lambda: None

    def _fill(self, position: int, target: arrays.Array) -> int:
        """Fill as much of an array as comes before a gap, and return how much that is."""
        filled = 0
        first = max(bisect_right(self._starts, position) - 1, 0)
        for index in range(first, len(self._ranges)):
            fetched, at = self._ranges[index], position + filled
            if filled == len(target) or not fetched.start <= at < fetched.end:
                break
            count = min(len(target) - filled, fetched.end - at)
            self._copy(fetched, at, target[filled : filled + count])
            filled += count
        return filled

    def close(self) -> None:
        self._ranges = ()
        super().close()

    def _copy(self, fetched: _FetchedRange, position: int, target: arrays.Array) -> None:
        """Fill ``target`` from a position in a range, without moving the buffer between tiers."""
        self._runtime.activate()
        with self._runtime.memory.operations:
            pin = self._runtime.memory.pin_in_place(fetched.buffer)
            try:
                buffer_access.read_into(self._runtime, pin, position - fetched.start, target)
            finally:
                pin.release()
