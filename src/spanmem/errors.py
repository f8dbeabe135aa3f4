"""The errors that spanmem adds to Python's own."""


class SpanmemError(Exception):
    """The base of every error defined here."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by arguments, since Dask's default way fails for a subclass of MemoryError."""
        return type(self), self.args, vars(self) or None


class OutOfMemory(SpanmemError, MemoryError):
    """A request that cannot be split does not fit its budget, with all else spilled."""


class DiskFull(SpanmemError, OSError):
    """The folder that spills or outputs go to has no room left."""


class Unsupported(SpanmemError, NotImplementedError):
    """A query has a construct that spanmem cannot run. Nothing has run yet."""


class DamagedData(SpanmemError, ValueError):
    """A file is cut off, changed since it was written, or not in a format that is known."""


class DeviceUnusable(SpanmemError, RuntimeError):
    """A GPU was asked for or is present, but cannot be used. The message names the cure."""


class RankFailed(SpanmemError, RuntimeError):
    """Another rank raised, died or stopped answering.

    Where `run` or `Session.run` raises it because a rank raised, it is also an instance of that
    exception's class.

    ``rank`` is the rank at fault, ``reason`` says what happened to it, and ``traceback`` is its
    traceback as text, or None if it left none.
    """

    def __init__(self, rank: int, reason: str, traceback: str | None = None) -> None:
        BaseException.__init__(self, rank, reason, traceback)
        self.rank = rank
        self.reason = reason
        self.traceback = traceback

    def __str__(self) -> str:
        return (
            f"{failure_summary(self)}\n\n{self.traceback}"
            if self.traceback
            else failure_summary(self)
        )


def failure_summary(failure: RankFailed) -> str:
    """Return which rank failed and why, without the traceback."""
    return f"rank {failure.rank} {failure.reason}"
