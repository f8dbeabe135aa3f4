"""Fetches parts of a file from an object store in a few large, concurrent requests.

The bytes wait in spillable buffers. So the number of requests does not depend on how many small
reads a decoder makes, and what is fetched may be larger than the budget.
"""

import io
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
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

_MAX_GAP_BYTES = 256 << 10  # which take less time to download than a request takes to start
_MIN_REQUEST_BYTES = 256 << 10
_MAX_REQUEST_BYTES = 32 << 20
_MAX_REQUESTS = 32

Range = tuple[int, int]
"""A start and an end in a file."""


@dataclass(frozen=True)
class _FetchedRange:
    start: int
    end: int
    buffer: Buffer


def coalesce(ranges: Iterable[Range], max_bytes: int) -> list[Range]:
    """Return ranges of at most ``max_bytes`` that cover these, and small gaps between them."""
    joined: list[Range] = []
    for start, end in sorted(ranges):
        if joined and start <= joined[-1][1] + _MAX_GAP_BYTES:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        elif start < end:
            joined.append((start, end))
    requests: list[Range] = []
    for start, end in joined:
        count = -(-(end - start) // max_bytes)
        requests += pairwise(start + (end - start) * i // count for i in range(count + 1))
    return requests


class RangeFetcher:
    """Makes the requests of one reader. Those in flight hold about ``allowance`` host bytes."""

    def __init__(self, runtime: Runtime, allowance: int, max_file_bytes: int) -> None:
        self._runtime = runtime
        self._request_bytes = min(max(allowance // 2, _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
        affordable = allowance // min(self._request_bytes, max_file_bytes)
        self.concurrency = min(max(affordable, 2), _MAX_REQUESTS)
        self._pool = ThreadPoolExecutor(self.concurrency, "spanmem-fetch")

    def fetch(
        self, file: InputFile, opened: pa.NativeFile, ranges: Iterable[Range]
    ) -> pa.NativeFile:
        """Return a file of the same size as ``opened``, in which only ``ranges`` can be read."""
        requests = coalesce(ranges, self._request_bytes)
        # A file that is implemented in Python serves one read at a time.
        is_serial = isinstance(opened, pa.PythonFile) or _is_python(file)
        futures = [
            self._pool.submit(self._request, file, None if is_serial else opened, *request)
            for request in requests
        ]
        try:
            pieces = [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
            wait(futures)
        return pa.PythonFile(_FetchedFile(self._runtime, pieces, file.size), "r")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _request(
        self, file: InputFile, shared: pa.NativeFile | None, start: int, end: int
    ) -> _FetchedRange:
        def operation(work: Work) -> _FetchedRange:
            block = work.allocate(end - start, Tier.HOST)
            target = arrays.view(block.address, end - start)
            if source.get_stream(start, end - start).readinto(target) != end - start:
                raise file.changed()
            return _FetchedRange(start, end, work.make_spillable(block, Tier.HOST))

        with file.open() if shared is None else nullcontext(shared) as source:
            return run_operator(self._runtime, operation)


def _is_python(file: InputFile) -> bool:
    return file.place.system is not None and file.place.system.type_name.startswith("py::")


class _FetchedFile(io.RawIOBase):
    """Reads from the pieces of a file, in whichever tier they lie. A read stops at a gap."""

    def __init__(self, runtime: Runtime, pieces: Sequence[_FetchedRange], size: int) -> None:
        self._runtime, self._pieces, self._size = runtime, pieces, size
        self._starts = [piece.start for piece in pieces]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> pa.Buffer:
        """Return one of Arrow's buffers, which Arrow takes with no copy."""
        size = max(min(size, self._size - self._position), 0)
        data = pa.allocate_buffer(size)
        target, filled = np.frombuffer(data, np.uint8), 0
        first = max(bisect_right(self._starts, self._position) - 1, 0)
        for index in range(first, len(self._pieces)):
            piece = self._pieces[index]
            if filled == size or not piece.start <= self._position < piece.end:
                break
            count = min(size - filled, piece.end - self._position)
            self._copy(piece, target[filled : filled + count])
            filled += count
            self._position += count
        return data[:filled]

    def close(self) -> None:
        self._pieces = ()
        super().close()

    def _copy(self, piece: _FetchedRange, target: arrays.Array) -> None:
        self._runtime.activate()
        with self._runtime.memory.operations:
            hold = self._runtime.memory.pin_in_place(piece.buffer)
            try:
                buffer_access.read_into(self._runtime, hold, self._position - piece.start, target)
            finally:
                hold.release()
