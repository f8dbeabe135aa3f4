"""The names of spans, and the kind of time that each is."""

from enum import Enum


class TimeCategory(Enum):
    """The value is what a report calls it."""

    YOURS = "your code"
    OPERATORS = "dataset operators"
    SHUFFLE = "shuffling"
    FILES = "files"
    SPILL = "spilling to host"
    DISK = "spilling to disk"
    COMPRESSION = "compression"
    TRAFFIC = "transfers"
    STORES = "stores"
    SAMPLING = "sampling"
    COMPILING = "compiling kernels"
    WAITING = "waiting"
    OTHER = "other"


JOB = "job"
PASSIVE = frozenset({JOB, "wait", "idle"})
"""A thread in one of these may only be waiting for another thread. So they are given the time
only on the job's own thread, and only while no other span is at work."""

_NAMES = {
    TimeCategory.YOURS: (JOB, "function", "actors"),
    TimeCategory.OPERATORS: ("plan", "operator"),
    TimeCategory.SHUFFLE: ("insert", "finish", "extract"),
    TimeCategory.FILES: ("read", "write"),
    TimeCategory.SPILL: ("spill",),
    TimeCategory.DISK: ("disk write", "disk read"),
    TimeCategory.COMPRESSION: ("compress", "decompress"),
    TimeCategory.TRAFFIC: ("send", "receive", "collective"),
    TimeCategory.STORES: ("store",),
    TimeCategory.SAMPLING: ("sample",),
    TimeCategory.COMPILING: ("compile",),
    TimeCategory.WAITING: ("wait", "idle"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}


def category_of(name: str, on_gpu: bool) -> TimeCategory:
    kind = _KINDS.get(name, TimeCategory.OTHER)
    return TimeCategory.DISK if kind is TimeCategory.SPILL and not on_gpu else kind
