"""How a job ended on a rank, and which exception its caller should get."""

import contextlib
import pickle
from collections import Counter
from dataclasses import dataclass

from spanmem.comm import pickling
from spanmem.comm.control.communicator import as_rank_failed
from spanmem.errors import RankFailed


@dataclass(frozen=True)
class JobOutcome:
    """One rank's result or failure."""

    pickled: bytes | None
    """The result. With a ``failure``, it is the exception, if that could be pickled."""
    failure: RankFailed | None = None
    lost: bool = False
    """Whether some rank has died, frozen or been cut off."""

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "JobOutcome":
        pickled = None
        if isinstance(error, Exception) and not isinstance(error, RankFailed):
            with contextlib.suppress(Exception):
                pickled = pickling.dumps(error)
        return cls(pickled, as_rank_failed(rank, error))


def root_cause(outcomes: dict[int, JobOutcome]) -> RankFailed | None:
    """Return what caused the first failure, if any. ``outcomes`` are in order of arrival.

    Where a rank raised, the result is also an instance of that exception's class, so that callers
    can catch what they would have caught had the job run in their own process.
    """
    failed = [outcome for outcome in outcomes.values() if outcome.failure]
    if not failed:
        return None
    cause = failed[0]
    if cause.lost:
        # A rank that is cut off blames the others, and is outvoted.
        reports = [outcome for outcome in failed if outcome.lost]
        votes = Counter(_failure_in(outcome).rank for outcome in reports)
        cause = max(reports, key=lambda outcome: votes[_failure_in(outcome).rank])

    # The blamed rank's own account has its exception, so prefer that.
    blamed_rank = _failure_in(cause).rank
    own_account = outcomes.get(blamed_rank)
    if own_account and own_account.failure and own_account.failure.rank == blamed_rank:
        cause = own_account

    if cause.pickled:
        with contextlib.suppress(Exception):  # its class may be unknown here, or final
            return _combine(_failure_in(cause), pickle.loads(cause.pickled))
    return cause.failure


def _failure_in(outcome: JobOutcome) -> RankFailed:
    assert outcome.failure is not None
    return outcome.failure


def _combine(failure: RankFailed, cause: Exception) -> RankFailed:
    """Return a copy of ``failure`` that also has the class and the attributes of ``cause``."""
    members = {"__module__": RankFailed.__module__, "__reduce__": lambda _: failure.__reduce__()}
    both: type[RankFailed] = type(RankFailed.__name__, (RankFailed, type(cause)), members)
    error = both(failure.rank, failure.reason, failure.traceback)
    error.__dict__ = cause.__dict__ | error.__dict__
    if isinstance(cause, OSError):
        for name in ("errno", "strerror", "filename"):
            setattr(error, name, getattr(cause, name))
    error.__cause__ = cause
    return error
