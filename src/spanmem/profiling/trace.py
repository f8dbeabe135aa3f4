"""The trace file: Chrome's trace-event JSON, with the ranks' totals under ``otherData``."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin, get_type_hints

from spanmem import __version__
from spanmem.errors import DamagedData
from spanmem.profiling.records import MemorySample, RankSummary, Trace, TraceSpan, printable

VERSION = 1
MARK = '{"traceEvents":[\n{"name":"spanmem","ph":"M"'
"""How every version starts. Older Perfettos need the events to come first."""

_FORMAT = "spanmem trace"
_IDS_A_RANK = 10_000
_MOST_RANKS = 1 << 16
_COUNTERS = {
    "device bytes": {"in use": "device", "taken": "device_taken"},
    "host bytes": {"in use": "host", "taken": "host_taken"},
    "disk bytes": {"in use": "disk"},
}


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _process_of(rank: int) -> int:
    """Perfetto keeps 0 for the kernel, and needs threads' ids to differ between processes."""
    return (rank + 1) * _IDS_A_RANK


def encode(trace: Trace, spans: Mapping[int, list[TraceSpan]]) -> Iterator[str]:
    """In pieces, with an event a line."""
    yield f'{MARK},"pid":{_process_of(0)},"args":{{}}}}'
    for summary in trace.summaries:
        for event in _events(summary, spans[summary.rank], trace.levels[summary.rank]):
            yield f",\n{event}"
    about = {"format": _FORMAT, "version": VERSION, "written_by": __version__}
    ranks = [summary._asdict() for summary in trace.summaries]
    about |= {"size": trace.size, "failures": trace.failures, "ranks": ranks}
    yield f'\n],\n"displayTimeUnit":"ms",\n"otherData":{_json(about)}}}\n'


def _events(
    summary: RankSummary, spans: list[TraceSpan], levels: list[MemorySample]
) -> Iterator[str]:
    pid = _process_of(summary.rank)

    def about(name: str, tid: int, /, **args: object) -> str:
        return _json({"name": name, "ph": "M", "pid": pid, "tid": tid, "args": args})

    yield about("process_name", pid, name=f"rank {summary.rank} on {summary.host}")
    yield about("process_sort_index", pid, sort_index=summary.rank)
    for place, name in enumerate(summary.threads):
        yield about("thread_name", pid + place, name=name)
    heads = [
        f'{{"name":{_json(total.label)},"cat":{_json(total.name)},"ph":"X","pid":{pid}'
        for total in summary.totals
    ]
    # Spans come as they ended, so of two that begin together, the later is the outer.
    inside_out = sorted(spans, key=lambda span: (-span.start, span.length))
    for thread, total, start, length in reversed(inside_out):
        yield f'{heads[total]},"tid":{pid + thread},"ts":{start},"dur":{length}}}'
    for name, series in _COUNTERS.items():
        if summary.gpu or name != "device bytes":
            head, before = {"name": name, "ph": "C", "pid": pid}, None
            for level in levels:
                if (args := {key: getattr(level, it) for key, it in series.items()}) != before:
                    yield _json(head | {"ts": level.time, "args": (before := args)})


def read(path: str) -> Trace:
    """Raises `DamagedData` for anything but a whole trace of a version that is known."""
    with open(path, "rb") as file:
        start = file.read(len(MARK))
        data = start + file.read() if start.lstrip().startswith(b"{") else b""
    foreign = f"{path} is not a trace of spanmem's; make one with --profile or profile="
    damaged = f"{path} is damaged or cut off; profile the job again"
    try:
        whole = json.loads(data)
        about = whole["otherData"]
        if about["format"] != _FORMAT:
            raise KeyError(_FORMAT)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise DamagedData(damaged if start == MARK.encode() else foreign) from None
    if type(version := about.get("version")) is int and version > VERSION:
        raise DamagedData(
            f"{path} is a trace of version {version}, and this spanmem reads up to {VERSION}; "
            "upgrade spanmem"
        )
    try:
        return _decode(about, whole["traceEvents"])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DamagedData(damaged) from None


def _decode(about: dict[str, Any], events: list[Any]) -> Trace:
    size, summaries = _typed(int, about["size"]), _typed(list[RankSummary], about["ranks"])
    ranks = [summary.rank for summary in summaries]
    named = [*ranks, *(traffic.peer for summary in summaries for traffic in summary.sent)]
    if about["version"] != VERSION or ranks != sorted(set(ranks)):
        raise ValueError
    if not max(named) < size <= _MOST_RANKS:
        raise ValueError
    changes: dict[int, dict[int, dict[str, int]]] = {_process_of(rank): {} for rank in ranks}
    for event in events:
        if event["ph"] == "C" and (series := _COUNTERS.get(event["name"])):
            change = changes[event["pid"]].setdefault(_typed(int, event["ts"]), {})
            change |= {field: _typed(int, event["args"][key]) for key, field in series.items()}
    levels: dict[int, list[MemorySample]] = {rank: [] for rank in ranks}
    for rank in ranks:
        level = MemorySample(0, 0, 0, 0, 0, 0)
        for time, change in sorted(changes[_process_of(rank)].items()):
            levels[rank].append(level := level._replace(time=time, **change))
    return Trace(size, _typed(list[str], about["failures"]), summaries, levels)


def _typed(kind: Any, value: Any) -> Any:
    """JSON's value as that type, with no number that is negative or absurd."""
    if get_origin(kind) is list and isinstance(value, list):
        return [_typed(get_args(kind)[0], item) for item in value]
    if get_origin(kind) is dict:
        return {printable(key): _typed(get_args(kind)[1], item) for key, item in value.items()}
    if hasattr(kind, "_fields"):
        given = value if isinstance(value, dict) else dict(zip(kind._fields, value, strict=True))
        return kind(*(_typed(hint, given[name]) for name, hint in _hints(kind).items()))
    if kind is str and isinstance(value, str):
        return printable(value, 2000)
    if type(value) in (kind, int) and kind in (int, float, bool) and 0 <= value < 1 << 63:
        return kind(value)
    raise TypeError


_hints = functools.cache(get_type_hints)
