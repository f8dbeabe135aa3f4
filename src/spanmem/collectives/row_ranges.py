"""Cuts a range of rows: into pieces, where files or shards meet, and among the ranks."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from spanmem.collectives.values import all_gather
from spanmem.context import Context


def split_rows(rows: range, step: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each piece of ``step`` rows, and then of the rest."""
    return ((start, min(start + step, rows.stop)) for start in rows[::step])


def overlapping_parts(
    starts: Sequence[int], start: int, stop: int
) -> Iterator[tuple[int, int, int]]:
    """Each part that has some of these rows, and which of its own rows they are.

    ``starts`` has the first row of each part, and then the number of rows.
    """
    while start < stop:
        part = bisect_right(starts, start) - 1
        end = min(stop, starts[part + 1])
        yield part, start - starts[part], end - starts[part]
        start = end


def even_share(count: int, part: int, parts: int) -> range:
    """One of so many consecutive runs, whose lengths differ by one at most."""
    return range(count * part // parts, count * (part + 1) // parts)


def global_row_range(ctx: Context, count: int) -> tuple[range, int]:
    """Where this rank's ``count`` rows lie when all are joined in rank order, and their total.

    All ranks call this together.
    """
    counts = all_gather(count, ctx)
    first = sum(counts[: ctx.rank])
    return range(first, first + count), sum(counts)
