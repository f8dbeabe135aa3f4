"""A shuffle from files to Parquet files, as each rank runs it."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

from spanmem.collectives.shuffler import Shuffler
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.files.destination import Written, check_in_sight
from spanmem.files.output import Draft
from spanmem.files.source import Source
from spanmem.stats import Stats

_LEAST_WRITING_BYTES = 48 << 20


@dataclass(frozen=True)
class Advance:
    """News for a progress bar: ``step`` is "read" or "write"."""

    step: str
    rows: int


@dataclass(frozen=True)
class RankResult:
    """``table_bytes`` is of the rows read, in memory."""

    device: str
    written: Written
    table_bytes: int
    stats: Stats


def shuffle_share(
    ctx: Context, source: Source, on: list[str], partitions: int, draft: Draft, target: str
) -> RankResult:
    table_bytes, allowance, written = 0, ctx.memory.host_budget // 4, Written()
    check_in_sight(draft, target)
    with Shuffler(partitions, ctx=ctx) as shuffler:
        with closing(source.read(ctx, allowance)) as tables:
            for _, table in tables:
                with table:
                    shuffler.insert(table, on)
                    table_bytes += table.nbytes
                    ctx._report(Advance("read", len(table)))
        shuffler.finish()
        files = [(p, partial(shuffler.extract, p)) for p in shuffler.local_partitions]
        useful = max(3 * max(all_gather(table_bytes, ctx)), _LEAST_WRITING_BYTES)
        written.add(
            ctx,
            draft,
            source.schema,
            files,
            min(allowance, useful),
            lambda rows: ctx._report(Advance("write", rows)),
        )
    return RankResult(ctx.device, written, table_bytes, ctx.stats())
