"""The names of spans, and the kind of time that each is."""

from enum import Enum


class Kind(Enum):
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
    Kind.YOURS: (JOB, "function", "actors"),
    Kind.OPERATORS: ("plan", "operator"),
    Kind.SHUFFLE: ("insert", "finish", "extract"),
    Kind.FILES: ("read", "write"),
    Kind.SPILL: ("spill",),
    Kind.DISK: ("disk write", "disk read"),
    Kind.COMPRESSION: ("compress", "decompress"),
    Kind.TRAFFIC: ("send", "receive", "collective"),
    Kind.STORES: ("store",),
    Kind.SAMPLING: ("sample",),
    Kind.COMPILING: ("compile",),
    Kind.WAITING: ("wait", "idle"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}


def kind_of(name: str, on_gpu: bool) -> Kind:
    kind = _KINDS.get(name, Kind.OTHER)
    return Kind.DISK if kind is Kind.SPILL and not on_gpu else kind
