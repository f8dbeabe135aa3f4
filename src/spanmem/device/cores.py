"""A rank's share of the CPU, for kernels that release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

_WORTH_THREADS_BYTES = 4 << 20


class Cores:
    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "spanmem-core")

    def run(self, tasks: Sequence[Callable[[], object]], nbytes: int) -> None:
        """Run tasks that touch ``nbytes`` in all. None is still running when this returns."""
        if self.count == 1 or nbytes < _WORTH_THREADS_BYTES:
            for task in tasks:
                task()
            return
        futures = []
        try:
            for task in tasks:
                futures.append(self._threads.submit(task))
            for future in futures:
                future.result()
        finally:
            wait(futures)  # they write to memory that the caller is about to free
