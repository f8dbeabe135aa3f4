"""The records that make up a profile.

Times are microseconds since the ranks' rendezvous, unless they are called seconds. A trace file
stores `RankSummary` by its fields' names, and `SpanTotal` and `SentBytes` by their fields' order.
"""

from dataclasses import dataclass
from typing import NamedTuple

_MAX_CHARACTERS = 300


def printable(text: str, limit: int = _MAX_CHARACTERS) -> str:
    """Return a text as short, valid UTF-8, with escapes for invisible or reordering characters."""
    text = text if len(text) <= limit else f"{text[: limit - 1]}…"
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # Python keeps a path's non-UTF-8 bytes so.
        return f"\\x{ord(character) & 0xFF:02x}"
    return character if character.isprintable() else ascii(character)[1:-1]


class SpanTotal(NamedTuple):
    """The total of all spans with one name and detail, including those that a trace leaves out.

    ``seconds`` is their length, summed over threads. ``share`` is the seconds of the rank's wall
    time that they were given, so a rank's shares add up to the length of its jobs.
    """

    name: str
    detail: str
    calls: int
    seconds: float
    share: float

    @property
    def label(self) -> str:
        return label_of(self.name, self.detail)


def label_of(name: str, detail: str) -> str:
    """Return the text that a viewer shows for a span."""
    return f"{name}: {detail}" if detail else name


class TraceSpan(NamedTuple):
    """One span. ``thread`` and ``total`` are indices in the lists of a `RankSummary`."""

    thread: int
    total: int
    start: int
    length: int


class MemorySample(NamedTuple):
    """The bytes in use in each tier, from ``time`` on.

    The ``_taken`` fields count all that is charged to a budget, whether idle or in use.
    """

    time: int
    device: int
    device_taken: int
    host: int
    host_taken: int
    disk: int


class SentBytes(NamedTuple):
    """The bytes that a rank has sent to one peer through one lane."""

    peer: int
    lane: str
    nbytes: int


class RankSummary(NamedTuple):
    """The state of a rank at the moment ``until``, when it was ``running`` a job or not.

    ``gpu`` is its GPU's name, or empty. ``counts`` has the whole numbers of its `Stats`. Spans
    below ``shortest`` are left out, and its clock is within ``clock_error`` of rank 0's.
    """

    rank: int
    host: str
    gpu: str
    spill_dir: str
    device_budget: int
    host_budget: int
    clock_error: int
    until: int
    running: bool
    shortest: int
    counts: dict[str, int]
    sent: list[SentBytes]
    threads: list[str]
    totals: list[SpanTotal]


@dataclass(frozen=True)
class ProfileUpdate:
    """The message that a profiled rank sends every so often.

    ``spans`` and ``memory_samples`` are those since its last update. ``unfinished`` are the
    spans that it is in. ``failure`` is what has ended its job.
    """

    summary: RankSummary
    spans: list[TraceSpan]
    unfinished: list[TraceSpan]
    memory_samples: list[MemorySample]
    failure: str | None


@dataclass(frozen=True)
class Trace:
    """All that a trace file holds but its spans.

    The job had ``size`` ranks. ``summaries`` and ``memory_samples`` (by rank) cover those that
    were heard from.
    """

    size: int
    failures: list[str]
    summaries: list[RankSummary]
    memory_samples: dict[int, list[MemorySample]]
