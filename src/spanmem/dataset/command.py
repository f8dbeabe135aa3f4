"""``spanmem shuffle``, as each rank runs it. The command's own process keeps the output's draft."""

from dataclasses import dataclass
from functools import partial

from spanmem.context import Context
from spanmem.dataset import writing
from spanmem.dataset.inputs import Scan
from spanmem.dataset.moving import Shuffle
from spanmem.files.destination import Written
from spanmem.files.output import Draft
from spanmem.files.publication import check_in_sight
from spanmem.files.source import Source
from spanmem.stats import Stats
from spanmem.table.frame import Frame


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
    table_bytes, written = 0, Written()

    def on_read(frame: Frame) -> None:
        nonlocal table_bytes
        table_bytes += frame.stored_bytes
        ctx._report(Advance("read", frame.rows))

    check_in_sight(draft, target)
    plan = Shuffle(Scan(source, ctx.size), on, partitions, ctx.size)
    write = partial(written.add, ctx, draft, on_rows=lambda n: ctx._report(Advance("write", n)))
    writing.write(ctx, plan, plan.schema, write, on_read)
    return RankResult(ctx.device, written, table_bytes, ctx.stats())
