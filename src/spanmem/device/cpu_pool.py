"""A rank's share of the CPU's cores, for kernels that release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait

from spanmem.threads import ThreadPool

_MIN_PARALLEL_BYTES = 4 << 20


class CpuPool:
    """Spreads the tasks of one operator over ``count`` cores."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPool("core", count)

    def run(self, tasks: Sequence[Callable[[], object]], nbytes: int) -> None:
        """Run tasks that touch ``nbytes`` in all. None is still running when this returns."""
        if self.count == 1 or nbytes < _MIN_PARALLEL_BYTES:
            for task in tasks:
                task()
            return
        # The threads share one iterator, since a future for each of thousands of tasks is slow.
        remaining = iter(tasks)

        def run_remaining() -> None:
            for task in remaining:
                task()

        futures = []
        try:
            for _ in range(min(self.count, len(tasks))):
                futures.append(self._threads.submit(run_remaining))
            for future in futures:
                future.result()
        finally:
            wait(futures)  # The tasks write to memory that the caller is about to free.
