"""Aligns the ranks' clocks, so that their spans lie on one time axis."""

from dataclasses import dataclass
from time import monotonic_ns

from spanmem.comm.groups.process_group import ProcessGroup

_ROUNDS = 8


@dataclass(frozen=True)
class AlignedClock:
    """A clock that gives the nanoseconds since rank 0 called `align`, to within ``error``."""

    origin: int
    error: int

    def __call__(self) -> int:
        return monotonic_ns() - self.origin


def align(group: ProcessGroup) -> AlignedClock:
    """Return a clock that agrees with rank 0's. All ranks call this together.

    No message arrives before it was sent. So those from rank 0 bound from above how far this clock
    is ahead of that rank's, and those to it bound it from below.
    """
    own_sends = []
    own_arrivals = []
    root_sends = []
    for _ in range(_ROUNDS):
        own_sends.append(monotonic_ns())
        root_sends.append(group.all_gather_small("init()", own_sends[-1])[0])
        own_arrivals.append(monotonic_ns())
    root_arrivals = group.all_gather_small("init()", own_arrivals if group.rank == 0 else None)[0]

    max_offset = min(own - root for own, root in zip(own_arrivals, root_sends, strict=True))
    min_offset = max(own - root for own, root in zip(own_sends, root_arrivals, strict=True))
    if min_offset <= 0 <= max_offset:  # This holds on one host, where it is the same clock.
        error = max(max_offset, -min_offset) if group.rank else 0
        return AlignedClock(origin=root_sends[0], error=error)
    offset = (min_offset + max_offset) // 2
    return AlignedClock(origin=root_sends[0] + offset, error=(max_offset - min_offset) // 2)
