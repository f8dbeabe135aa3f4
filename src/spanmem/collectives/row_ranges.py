"""Divides a range of rows: into pieces, where files or shards meet, and among the ranks."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from spanmem.collectives.values import all_gather
from spanmem.context import Context


def split_rows(rows: range, step: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each piece of ``step`` rows. The last may be shorter."""
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def overlapping_parts(
    starts: Sequence[int], start: int, stop: int
) -> Iterator[tuple[int, int, int]]:
    """Yield each part that has some of these rows, with their start and stop within that part.

    ``starts`` has the first row of each part, and then the number of rows.
    """
    while start < stop:
        part = bisect_right(starts, start) - 1
        end = min(stop, starts[part + 1])
        yield part, start - starts[part], end - starts[part]
        start = end


def even_share(count: int, part: int, parts: int) -> range:
    """Return one of ``parts`` consecutive ranges that cover ``count`` rows as evenly as can be."""
    return range(count * part // parts, count * (part + 1) // parts)


def global_row_range(ctx: Context, count: int) -> tuple[range, int]:
    """Return where this rank's ``count`` rows lie when all ranks' are joined, and their total.

    All ranks call this together.
    """
    counts = all_gather(count, ctx)
    first = sum(counts[: ctx.rank])
    return range(first, first + count), sum(counts)
