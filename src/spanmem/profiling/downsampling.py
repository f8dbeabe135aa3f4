"""Memory over time, in a bounded number of points."""

from itertools import groupby

from spanmem.profiling.records import MemorySample


def downsample(levels: list[MemorySample], most: int) -> list[MemorySample]:
    """At most ``most`` points. Each stretch of time keeps its peaks, and the level that it left."""
    if len(levels) <= most:
        return levels
    # A power of two, so that doing this again joins whole stretches and spreads no peak further.
    width = 1 << ((levels[-1].time - levels[0].time) // (most // 2 - 1)).bit_length()
    kept = []
    for _, group in groupby(levels, lambda level: level.time // width):
        *earlier, last = group
        if earlier:
            peaks = MemorySample(*map(max, *earlier, last))
            kept.append(peaks._replace(time=earlier[0].time))
        kept.append(last)
    return kept
