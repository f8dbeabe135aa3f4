"""Reports how far a running plan's scans have come, for a progress bar."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spanmem.context import Context
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scans.files import scans_of

_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class ScanProgress:
    """The rows that a rank's scans have given so far, and about how many they will give."""

    rank: int
    rows: int
    expected_rows: int


ProgressCallback = Callable[[ScanProgress], None]


@contextlib.contextmanager
def reporting(ctx: Context, operators: PlanNode, report: ProgressCallback | None) -> Iterator[None]:
    """Call ``report`` from another thread while the block runs, and once at its end."""
    if report is None:
        yield
        return
    scans, has_ended = scans_of(operators), threading.Event()
    expected = sum(scan.estimated_rows for scan in scans)

    def report_now() -> None:
        report(ScanProgress(ctx.rank, sum(scan.metrics.rows for scan in scans), expected))

    def report_regularly() -> None:
        while not has_ended.wait(_INTERVAL_SECONDS):
            report_now()

    thread = threading.Thread(target=report_regularly, name="spanmem-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
    report_now()
