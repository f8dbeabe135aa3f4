"""The errors that spanmem adds to Python's own."""


class SpanmemError(Exception):
    """The base of every error defined here."""

    def __reduce__(self) -> tuple[object, ...]:
        """The way that Dask pickles exceptions by default fails for a kind of MemoryError."""
        return type(self), self.args, vars(self) or None


class OutOfMemory(SpanmemError, MemoryError):
    """A request that cannot be split does not fit its budget, with all else spilled."""


class DiskFull(SpanmemError, OSError):
    """The folder that spills or outputs go to has no room left."""


class DamagedData(SpanmemError, ValueError):
    """Bytes read from a disk are cut off, or are not the bytes that were written."""


class DeviceUnusable(SpanmemError, RuntimeError):
    """A GPU was asked for or is present, but cannot be used. The message names the cure."""


class RankFailed(SpanmemError, RuntimeError):
    """Another rank raised, died or stopped answering.

    ``rank`` is the rank at fault, ``reason`` says what happened to it, and ``traceback`` is its
    traceback as text, or None if it left none.
    """

    def __init__(self, rank: int, reason: str, traceback: str | None = None) -> None:
        BaseException.__init__(self, rank, reason, traceback)
        self.rank = rank
        self.reason = reason
        self.traceback = traceback

    def __str__(self) -> str:
        summary = f"rank {self.rank} {self.reason}"
        return f"{summary}\n\n{self.traceback}" if self.traceback else summary
