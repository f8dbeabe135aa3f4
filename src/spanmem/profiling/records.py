"""What is known of a rank. Times are microseconds since the ranks met, unless named seconds."""

from dataclasses import dataclass
from typing import NamedTuple

_MOST_CHARACTERS = 300


def printable(text: str, most: int = _MOST_CHARACTERS) -> str:
    """Short and valid UTF-8, with escapes for what cannot be seen or would reorder its line."""
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return text if text.isprintable() else "".join(map(_visible, text))


def _visible(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # how Python keeps a byte of a path that is not UTF-8
        return f"\\x{ord(character) & 0xFF:02x}"
    return character if character.isprintable() else ascii(character)[1:-1]


class SpanTotal(NamedTuple):
    """Of all spans with one name and detail, those that a trace leaves out included.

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
    return f"{name}: {detail}" if detail else name


class TraceSpan(NamedTuple):
    """``thread`` and ``total`` are places in a `RankSummary`'s lists."""

    thread: int
    total: int
    start: int
    length: int


class MemorySample(NamedTuple):
    """Bytes from ``time`` on. What is ``taken`` counts against a budget, idle or in use."""

    time: int
    device: int
    device_taken: int
    host: int
    host_taken: int
    disk: int


class SentBytes(NamedTuple):
    peer: int
    lane: str
    nbytes: int


class RankSummary(NamedTuple):
    """A rank at the moment ``until``, when it was ``running`` a job or not.

    ``gpu`` is its card's name, or empty. ``counts`` has the whole numbers of its `Stats`. Spans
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
    """``spans`` and ``levels`` are those since the rank's last update.

    ``unfinished`` are the spans that it is in. ``failure`` is what has ended its job.
    """

    summary: RankSummary
    spans: list[TraceSpan]
    unfinished: list[TraceSpan]
    levels: list[MemorySample]
    failure: str | None


@dataclass(frozen=True)
class Trace:
    """``summaries`` and their ``levels`` are of the ranks that were heard from, of ``size``."""

    size: int
    failures: list[str]
    summaries: list[RankSummary]
    levels: dict[int, list[MemorySample]]
