"""Reduces a rank's samples of memory use to a bounded number, and keeps their peaks."""

from itertools import groupby

from spanmem.profiling.records import MemorySample


def downsample(samples: list[MemorySample], limit: int) -> list[MemorySample]:
    """Return at most ``limit`` samples. Each interval keeps its peaks, and its last sample."""
    if len(samples) <= limit:
        return samples
    duration = samples[-1].time - samples[0].time
    intervals = limit // 2 - 1
    # The width is a power of two, so a later call joins whole intervals and spreads no peak.
    width = 1 << (duration // intervals).bit_length()
    kept = []
    for _, group in groupby(samples, lambda sample: sample.time // width):
        *earlier, last = group
        if earlier:
            peaks = MemorySample(*map(max, *earlier, last))
            kept.append(peaks._replace(time=earlier[0].time))
        kept.append(last)
    return kept
