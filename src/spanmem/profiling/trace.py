"""Encodes and reads a trace: Chrome's trace-event JSON, with our totals under ``otherData``."""

import functools
import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, get_args, get_origin, get_type_hints

from spanmem import __version__
from spanmem.errors import DamagedData
from spanmem.profiling.records import MemorySample, RankSummary, Trace, TraceSpan, printable

VERSION = 1
MARK = '{"traceEvents":[\n{"name":"spanmem","ph":"M"'
"""The start of every trace, in any version. Older Perfettos need the events to come first."""

_FORMAT = "spanmem trace"
_IDS_PER_RANK = 10_000
_MAX_RANKS = 1 << 16
# Each counter of the trace, with the field of `MemorySample` that each of its series shows.
_COUNTERS = {
    "device bytes": {"in use": "device", "taken": "device_taken"},
    "host bytes": {"in use": "host", "taken": "host_taken"},
    "disk bytes": {"in use": "disk"},
}


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _process_id(rank: int) -> int:
    """Return the id of a rank's process in the trace, which is also that of its first thread.

    Perfetto keeps 0 for the kernel, and needs threads' ids to differ between processes.
    """
    return (rank + 1) * _IDS_PER_RANK


def encode(trace: Trace, spans: Mapping[int, list[TraceSpan]]) -> Iterator[str]:
    """Yield the text of a trace file in pieces, with one event on each line."""
    yield f'{MARK},"pid":{_process_id(0)},"args":{{}}}}'
    for summary in trace.summaries:
        events = chain(
            _metadata_events(summary),
            _span_events(summary, spans[summary.rank]),
            _counter_events(summary, trace.memory_samples[summary.rank]),
        )
        for event in events:
            yield f",\n{event}"
    other_data = {
        "format": _FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "size": trace.size,
        "failures": trace.failures,
        "ranks": [summary._asdict() for summary in trace.summaries],
    }
    yield f'\n],\n"displayTimeUnit":"ms",\n"otherData":{_json(other_data)}}}\n'


def _metadata_events(summary: RankSummary) -> Iterator[str]:
    """Yield the events that name a rank's process and its threads."""
    pid = _process_id(summary.rank)

    def event(name: str, tid: int, /, **args: object) -> str:
        return _json({"name": name, "ph": "M", "pid": pid, "tid": tid, "args": args})

    yield event("process_name", pid, name=f"rank {summary.rank} on {summary.host}")
    yield event("process_sort_index", pid, sort_index=summary.rank)
    for index, name in enumerate(summary.threads):
        yield event("thread_name", pid + index, name=name)


def _span_events(summary: RankSummary, spans: list[TraceSpan]) -> Iterator[str]:
    """Yield an event for each span, outer ones first. They are many, so no encoder is called."""
    pid = _process_id(summary.rank)
    prefixes = [
        f'{{"name":{_json(total.label)},"cat":{_json(total.name)},"ph":"X","pid":{pid}'
        for total in summary.totals
    ]
    # Spans come as they ended, so of two that begin together, the later is the outer.
    inside_out = sorted(spans, key=lambda span: (-span.start, span.length))
    for thread, total, start, length in reversed(inside_out):
        yield f'{prefixes[total]},"tid":{pid + thread},"ts":{start},"dur":{length}}}'


def _counter_events(summary: RankSummary, samples: list[MemorySample]) -> Iterator[str]:
    """Yield an event for each change in the bytes of each tier."""
    pid = _process_id(summary.rank)
    for name, series in _COUNTERS.items():
        if name == "device bytes" and not summary.gpu:
            continue
        previous = None
        for sample in samples:
            values = {key: getattr(sample, field) for key, field in series.items()}
            if values != previous:
                yield _json(
                    {"name": name, "ph": "C", "pid": pid, "ts": sample.time, "args": values}
                )
            previous = values


def read(path: str) -> Trace:
    """Read a trace. Raises `DamagedData` for anything but a whole one of a known version."""
    with open(path, "rb") as file:
        start = file.read(len(MARK))
        data = start + file.read() if start.lstrip().startswith(b"{") else b""
    foreign = f"{path} is not a trace of spanmem's; make one with --profile or profile="
    damaged = f"{path} is damaged or cut off; profile the job again"
    try:
        document = json.loads(data)
        other_data = document["otherData"]
        if other_data["format"] != _FORMAT:
            raise KeyError(_FORMAT)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise DamagedData(damaged if start == MARK.encode() else foreign) from None
    version = other_data.get("version")
    if type(version) is int and version > VERSION:
        raise DamagedData(
            f"{path} is a trace of version {version}, and this spanmem reads up to {VERSION}; "
            "upgrade spanmem"
        )
    try:
        return _decode(other_data, document["traceEvents"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DamagedData(damaged) from None


def _decode(other_data: dict[str, Any], events: list[Any]) -> Trace:
    """Return the trace in parsed JSON. Raises a built-in error if anything in it is wrong."""
    size = _validate(int, other_data["size"])
    summaries = _validate(list[RankSummary], other_data["ranks"])
    ranks = [summary.rank for summary in summaries]
    peers = [sent.peer for summary in summaries for sent in summary.sent]
    if other_data["version"] != VERSION or ranks != sorted(set(ranks)):
        raise ValueError
    if not max(ranks + peers) < size <= _MAX_RANKS:
        raise ValueError
    return Trace(
        size=size,
        failures=_validate(list[str], other_data["failures"]),
        summaries=summaries,
        memory_samples=_decode_samples(ranks, events),
    )


def _decode_samples(ranks: list[int], events: list[Any]) -> dict[int, list[MemorySample]]:
    """Return each rank's samples of memory, from the counter events that record their changes."""
    # These are the fields that changed, by process and then by time.
    changes: dict[int, dict[int, dict[str, int]]] = {_process_id(rank): {} for rank in ranks}
    for event in events:
        if event["ph"] != "C" or event["name"] not in _COUNTERS:
            continue
        change = changes[event["pid"]].setdefault(_validate(int, event["ts"]), {})
        for key, field in _COUNTERS[event["name"]].items():
            change[field] = _validate(int, event["args"][key])

    samples: dict[int, list[MemorySample]] = {rank: [] for rank in ranks}
    for rank in ranks:
        sample = MemorySample(time=0, device=0, device_taken=0, host=0, host_taken=0, disk=0)
        for time, change in sorted(changes[_process_id(rank)].items()):
            sample = sample._replace(time=time, **change)
            samples[rank].append(sample)
    return samples


def _validate(expected: Any, value: Any) -> Any:
    """Return a JSON value as the ``expected`` type, or raise.

    No number may be negative or absurd, and texts are made printable.
    """
    if get_origin(expected) is list and isinstance(value, list):
        return [_validate(get_args(expected)[0], item) for item in value]
    if get_origin(expected) is dict:
        value_type = get_args(expected)[1]
        return {printable(key): _validate(value_type, item) for key, item in value.items()}
    if hasattr(expected, "_fields"):  # A NamedTuple is stored as an object or an array.
        given = (
            value if isinstance(value, dict) else dict(zip(expected._fields, value, strict=True))
        )
        fields = {name: _validate(hint, given[name]) for name, hint in _hints(expected).items()}
        return expected(**fields)
    if expected is str and isinstance(value, str):
        return printable(value, 2000)
    if type(value) in (expected, int) and expected in (int, float, bool) and 0 <= value < 1 << 63:
        return expected(value)
    raise TypeError


_hints = functools.cache(get_type_hints)
