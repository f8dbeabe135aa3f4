"""What all the readers of one read share."""

import threading
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import pyarrow as pa

from spanmem.io.parquet.decoder.loading import RangeLoader
from spanmem.io.parquet.reader.budget import DecodingBudget
from spanmem.io.parquet.reader.planning import ParquetScanPlan
from spanmem.runtime.runtime import Runtime


@dataclass(frozen=True)
class ParquetReadState:
    """One rank's read of a scan's files."""

    runtime: Runtime
    plan: ParquetScanPlan
    schema: pa.Schema
    """The columns of the result."""
    needed: list[str]
    """The columns of the result, and then those that only the filter tests."""
    budget: DecodingBudget
    loader: RangeLoader | None
    """None if the read does not use the kernels."""
    stopped: threading.Event
    """An event that is set once the consumer wants no more rows."""

    def turn(self) -> AbstractContextManager[None]:
        """On a GPU the threads take turns. On a CPU their kernels must run side by side."""
        return self.loader.turn if self.loader and self.runtime.gpu else nullcontext()

    def check_not_stopped(self) -> None:
        if self.stopped.is_set():
            raise CancelledError
