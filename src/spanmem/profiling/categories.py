"""Sorts the names of spans into the categories of time that a report shows."""

from enum import Enum


class TimeCategory(Enum):
    """A category of time. Its value is what a report calls it, and its name is a class in CSS."""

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
"""The name of the span that covers a whole job."""
PASSIVE = frozenset({JOB, "wait", "idle"})
"""The spans in which a thread may only be waiting for another thread.

They are given time only on the job's own thread, and only while no other span is at work.
"""

_SPAN_NAMES = {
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
_CATEGORY_BY_NAME = {name: category for category, names in _SPAN_NAMES.items() for name in names}


def category_of(name: str, on_gpu: bool) -> TimeCategory:
    """Return the category of a span. Without a GPU, all spilling goes to the disk."""
    category = _CATEGORY_BY_NAME.get(name, TimeCategory.OTHER)
    return TimeCategory.DISK if category is TimeCategory.SPILL and not on_gpu else category
