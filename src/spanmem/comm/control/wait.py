"""Describes something that a rank waits for, so that a wait which cannot end can be explained."""

from collections.abc import Callable, Collection
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Wait:
    """A condition to wait for. Its functions are called under `Communicator.changed`."""

    done: Callable[[], object]
    """Returns whether the wait is over."""
    what: str = ""
    """The user's call that is waiting, such as "barrier()". It is empty for a wait on transfers."""
    absent: Callable[[], Collection[int]] = tuple
    """Returns the ranks whose own code has yet to make the call that this one needs."""
    counterpart: str = ""
    """The call that is needed of those ranks, if it is not ``what``: a send, for a receive."""
    any_will_do: bool = False
    """Whether one of the absent ranks is enough, rather than all."""
    end_early: Callable[[], None] | None = None
    """Ends a wait that can be left for later. It is called instead of reporting a deadlock."""

    @property
    def needed_call(self) -> str:
        return self.counterpart or self.what


def call_mismatch(*calls: tuple[int, str]) -> ValueError:
    """Return the error for ranks that made different calls. Each is a rank and what it called."""
    first, *others = (f"rank {rank} called {what}" for rank, what in calls)
    return ValueError(
        f"{first} where {' and '.join(others)}; "
        "all ranks must make the same collective calls in the same order"
    )
