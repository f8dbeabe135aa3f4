"""The section on memory: a chart a tier, over time."""

import math
from collections.abc import Sequence
from statistics import fmean
from xml.etree.ElementTree import Element

from spanmem.config import format_size
from spanmem.profiling.records import MemorySample
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.formatting import duration
from spanmem.profiling.report.markup import Child, tag

_COLUMNS = 400
_HEIGHT = 120
_TOP = 18  # room for the highest label


def over_time(findings: TraceAnalysis) -> list[Child]:
    ranks, several = findings.ranks, len(findings.ranks) > 1
    end = max(max(rank.until for rank in ranks), 1)

    def across(field: str) -> list[tuple[int, ...]]:
        """For each column, every rank's highest level in it."""
        each = (_columns(findings.trace.levels[r.rank], field, r.until, end) for r in ranks)
        return list(zip(*each, strict=True))

    charts: list[Child] = []
    for tier in ("device", "host", "disk")[not findings.on_gpu :]:
        used, in_memory = across(tier), tier != "disk"
        lines: dict[str, Sequence[float]] = {"mean": [*map(fmean, used)], "most": [*map(max, used)]}
        if in_memory:
            lines = {"taken": [*map(max, across(f"{tier}_taken"))]} | lines
        budget = max(getattr(rank, f"{tier}_budget") for rank in ranks) if in_memory else 0
        highest = max(map(max, lines.values()))
        # The pools count their peaks themselves, and so miss none between two samples.
        peak = max(highest, *(rank.counts.get(f"peak_{tier}_bytes", 0) for rank in ranks))
        words = f"at most {format_size(peak)}{' a rank' * several}" if peak else "not used"
        words += f", of a budget of {format_size(budget)}" * in_memory
        title = tag("h3", tier.capitalize(), tag("span.note", f" {words}"))
        charts += [title, _chart(f"{tier}: {words}", lines, budget, end) if highest else None]
    keys = {"most": "in use on the fullest rank", "mean": "on the average rank"}
    keys = keys if several else {"most": "in use"}
    keys |= {"taken": "taken, with what is kept for reuse", "budget": "budget"}
    legend = (tag("span.key", tag(f"i.{name}"), words) for name, words in keys.items())
    return [tag("p.keys", *legend), *charts]


def _columns(levels: list[MemorySample], field: str, until: int, end: int) -> list[int]:
    columns, times = [0] * _COLUMNS, [*(level.time for level in levels), until]
    for level, following in zip(levels, times[1:], strict=True):
        first, last = (min(t * _COLUMNS // end, _COLUMNS - 1) for t in (level.time, following))
        for column in range(first, last + 1):
            columns[column] = max(columns[column], getattr(level, field))
    return columns


def _chart(label: str, lines: dict[str, Sequence[float]], budget: int, end: int) -> Element:
    highest = max(map(max, lines.values()))
    near = 0 < budget <= 4 * highest  # a distant budget would flatten the lines
    top = max(highest, budget) if near else highest

    def y(nbytes: float) -> float:
        return round(_TOP + _HEIGHT * (1 - nbytes / top), 1)

    def rule(kind: str, nbytes: float) -> Element:
        return tag(f"line.{kind}", x1=0, x2="100%", y1=y(nbytes), y2=y(nbytes))

    paths = []
    for name, values in lines.items():
        changes = (n for n in range(1, _COLUMNS) if values[n] != values[n - 1])
        steps = f"M0 {y(values[0])}{''.join(f'H{n}V{y(values[n])}' for n in changes)}H{_COLUMNS}"
        paths.append(tag(f"path.{name}", d=steps + f"V{y(0)}H0Z" * (name == "mean")))
    height, marks = _TOP + _HEIGHT + 22, (top, top / 2)
    box = {"viewBox": f"0 0 {_COLUMNS} {height}", "preserveAspectRatio": "none"}
    ticks = [
        tag("text.middle" if n else "text", duration(n), x=f"{n * 1e8 / end:.2f}%", y=height - 5)
        for n in _ticks(end / 1e6)
    ]
    return tag(
        "svg.chart",
        *(rule("grid", nbytes) for nbytes in (*marks, 0)),
        tag("svg", *paths, **box),
        rule("budget", budget) if near else None,
        *(tag("text", format_size(nbytes), x=0, y=y(nbytes) - 5) for nbytes in marks),
        *ticks,
        width="100%",
        height=height,
        role="img",
        aria_label=label,
    )


def _ticks(seconds: float) -> list[float]:
    unit = 3600 if seconds >= 18_000 else 60 if seconds >= 300 else 1
    power = unit * 10.0 ** math.floor(math.log10(seconds / unit / 6))
    step = next(power * n for n in (1, 2, 5, 10) if seconds / (power * n) <= 6)
    return [step * n for n in range(7) if step * n <= 0.96 * seconds]
