"""``spanmem shuffle``, as each rank runs it. The command's own process keeps the output's draft."""

from dataclasses import dataclass
from functools import partial

from spanmem.context import Context
from spanmem.io.commit.committer import check_visible
from spanmem.io.commit.disk import StagingFolder
from spanmem.io.parquet.writer.folder import WrittenParts
from spanmem.io.scan.source import FileSource
from spanmem.query import write_parquet
from spanmem.query.physical.exchange import HashShuffle
from spanmem.query.physical.scan import FileScan
from spanmem.stats import Stats
from spanmem.table.record_batch import RecordBatch


@dataclass(frozen=True)
class ShuffleProgress:
    """News for a progress bar: ``step`` is "read" or "write"."""

    step: str
    rows: int


@dataclass(frozen=True)
class ShuffleRankResult:
    """``table_bytes`` is of the rows read, in memory."""

    device: str
    written: WrittenParts
    table_bytes: int
    stats: Stats


def shuffle_on_rank(
    ctx: Context,
    source: FileSource,
    on: list[str],
    partitions: int,
    draft: StagingFolder,
    target: str,
) -> ShuffleRankResult:
    table_bytes, written = 0, WrittenParts()

    def on_read(frame: RecordBatch) -> None:
        nonlocal table_bytes
        table_bytes += frame.stored_bytes
        ctx.report_progress(ShuffleProgress("read", frame.rows))

    check_visible(draft, target)
    plan = HashShuffle(FileScan(source, ctx.size), on, partitions, ctx.size)
    write = partial(
        written.add, ctx, draft, on_rows=lambda n: ctx.report_progress(ShuffleProgress("write", n))
    )
    write_parquet.write(ctx, plan, plan.schema, write, on_read)
    return ShuffleRankResult(ctx.device, written, table_bytes, ctx.stats())
