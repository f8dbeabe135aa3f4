"""The part of ``spanmem shuffle`` that each rank runs. The command's own process commits."""

from dataclasses import dataclass
from functools import partial

from spanmem.context import Context
from spanmem.io.commit.committer import check_visible
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.parquet.writer.folder import WrittenParts
from spanmem.io.scan.source import FileSource
from spanmem.query import write_parquet
from spanmem.query.logical.nodes import Repartition, Scan
from spanmem.query.planning import physical_plan
from spanmem.stats import Stats
from spanmem.table.record_batch import RecordBatch


@dataclass(frozen=True)
class ShuffleProgress:
    """An update for the progress bar. ``step`` is "read" or "write"."""

    step: str
    rows: int


@dataclass(frozen=True)
class ShuffleRankResult:
    """What one rank did. ``table_bytes`` is the size in memory of the rows that it read."""

    device: str
    written: WrittenParts
    table_bytes: int
    stats: Stats


def shuffle_on_rank(
    ctx: Context,
    source: FileSource,
    on: list[str],
    partitions: int,
    staging: StagingFolder,
    target: str,
    compression: str,
) -> ShuffleRankResult:
    """Shuffle the source's rows, and write this rank's partitions into the staging folder."""
    table_bytes, written = 0, WrittenParts()

    def on_read(batch: RecordBatch) -> None:
        nonlocal table_bytes
        table_bytes += batch.stored_bytes
        ctx.report_progress(ShuffleProgress("read", batch.rows))

    check_visible(staging, target)
    plan = physical_plan(ctx, Repartition(Scan(source), tuple(on), partitions))
    write = partial(
        written.add,
        ctx,
        staging,
        on_rows=lambda n: ctx.report_progress(ShuffleProgress("write", n)),
        compression=compression,
    )
    write_parquet.write(ctx, plan, plan.schema, write, on_read)
    return ShuffleRankResult(ctx.device, written, table_bytes, ctx.stats())
