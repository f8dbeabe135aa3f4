"""Threads that go on working while the interpreter exits, when the standard pool's would not."""

import queue
import threading
from collections.abc import Callable


class Threads:
    """Each calls ``prepare`` first. Tasks must not raise."""

    def __init__(self, count: int, name: str, prepare: Callable[[], None]) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(None, self._run, f"{name}-{number}", (prepare,), daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        """Returns once the tasks have run."""
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self, prepare: Callable[[], None]) -> None:
        prepare()
        while task := self._tasks.get():
            task()
            del task  # with the memory that it refers to
