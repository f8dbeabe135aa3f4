"""One clock for all ranks."""

from dataclasses import dataclass
from time import monotonic_ns

from spanmem.comm.groups.process_group import ProcessGroup

_ROUNDS = 8


@dataclass(frozen=True)
class AlignedClock:
    """Nanoseconds since rank 0 began to align, to within ``error``."""

    origin: int
    error: int

    def __call__(self) -> int:
        return monotonic_ns() - self.origin


def align(team: ProcessGroup) -> AlignedClock:
    """All ranks call this together.

    No message arrives before it was sent. So those from rank 0 bound from above how far a clock is
    ahead of that rank's, and those to it from below.
    """
    stamps, arrivals = [], []
    for _ in range(_ROUNDS):
        sent = monotonic_ns()
        firsts = team.all_gather_small("init()", sent)[0]
        stamps.append((sent, firsts))
        arrivals.append(monotonic_ns())
    firsts_arrivals = team.all_gather_small("init()", arrivals if team.rank == 0 else None)[0]
    most = min(here - firsts for (_, firsts), here in zip(stamps, arrivals, strict=True))
    least = max(sent - there for (sent, _), there in zip(stamps, firsts_arrivals, strict=True))
    if least <= 0 <= most:  # as on one host, where it is the same clock
        return AlignedClock(stamps[0][1], max(most, -least) if team.rank else 0)
    return AlignedClock(stamps[0][1] + (least + most) // 2, (most - least) // 2)
