"""How a job ended on a rank, and what its caller should raise."""

import contextlib
import pickle
from collections import Counter
from dataclasses import dataclass

import cloudpickle

from spanmem.comm.control.communicator import as_rank_failed
from spanmem.errors import RankFailed


@dataclass(frozen=True)
class JobOutcome:
    """``pickled`` is the result or, with a ``failure``, the exception if that could be pickled.

    ``lost`` says that some rank has died, frozen or been cut off.
    """

    pickled: bytes | None
    failure: RankFailed | None = None
    lost: bool = False

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "JobOutcome":
        pickled = None
        if isinstance(error, Exception) and not isinstance(error, RankFailed):
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
        return cls(pickled, as_rank_failed(rank, error))


def root_cause(outcomes: dict[int, JobOutcome]) -> RankFailed | None:
    """The first failure's root cause. ``outcomes`` are in the order in which they came.

    Where a rank raised, the result is also an instance of that exception's class, so that callers
    can catch what they would have caught had the job run in their own process.
    """
    first = next((outcome for outcome in outcomes.values() if outcome.failure), None)
    if first is None or first.failure is None:
        return None
    if first.lost:  # a rank that is cut off blames the others, and is outvoted
        accusers = [(o.failure.rank, o) for o in outcomes.values() if o.failure and o.lost]
        votes = Counter(rank for rank, _ in accusers)
        first = max(accusers, key=lambda accuser: votes[accuser[0]])[1]
    assert first.failure is not None
    own = outcomes.get(first.failure.rank, first)
    root = own if own.failure and own.failure.rank == first.failure.rank else first
    assert root.failure is not None
    if root.pickled:
        with contextlib.suppress(Exception):  # its class may be unknown here, or final
            return _as_both(root.failure, pickle.loads(root.pickled))
    return root.failure


def _as_both(failure: RankFailed, cause: Exception) -> RankFailed:
    members = {"__module__": RankFailed.__module__, "__reduce__": lambda _: failure.__reduce__()}
    both: type[RankFailed] = type(RankFailed.__name__, (RankFailed, type(cause)), members)
    error = both(failure.rank, failure.reason, failure.traceback)
    error.__dict__ = cause.__dict__ | error.__dict__
    for name in ("errno", "strerror", "filename") if isinstance(cause, OSError) else ():
        setattr(error, name, getattr(cause, name))
    error.__cause__ = cause
    return error
