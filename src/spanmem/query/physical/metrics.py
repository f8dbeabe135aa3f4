"""What an operator did in its last run on this rank, for `explain`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class OperatorMetrics:
    """The rows that an operator gave, and the time that the host spent on it or waiting for it.

    The time of a run of row-wise operators counts for the last of them.
    """

    rows: int = 0
    seconds: float = 0
    is_fused: bool = False
    """Whether some of its rows went straight on into the work of the operator above it."""
    has_run: bool = False

    def restart(self) -> None:
        self.rows, self.seconds, self.is_fused, self.has_run = 0, 0, False, True

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def __str__(self) -> str:
        rows = "fused with the next" if self.is_fused else f"{self.rows:,} rows"
        return f"{rows}, {1000 * self.seconds:.1f} ms" if self.seconds else rows


running_operator = ContextVar[OperatorMetrics]("spanmem operator")
"""The metrics of the operator whose actor is running."""
