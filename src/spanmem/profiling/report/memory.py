"""Renders the section on memory, which has a chart of each tier over time."""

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
_TOP = 18  # This leaves room for the highest label.
_BOTTOM = 22  # This leaves room for the time axis.


def over_time(analysis: TraceAnalysis) -> list[Child]:
    """Return the legend, and a heading and a chart for each tier."""
    parts: list[Child] = [_legend(len(analysis.ranks))]
    tiers = ("device", "host", "disk") if analysis.on_gpu else ("host", "disk")
    for tier in tiers:
        parts += _tier_section(analysis, tier)
    return parts


def _legend(ranks: int) -> Element:
    """Return the legend. Its keys are the names of the lines, and their classes in CSS."""
    if ranks > 1:
        labels = {"most": "in use on the fullest rank", "mean": "on the average rank"}
    else:
        labels = {"most": "in use"}
    labels |= {"taken": "taken, with what is kept for reuse", "budget": "budget"}
    keys = [tag("span.key", tag(f"i.{line}"), label) for line, label in labels.items()]
    return tag("p.keys", *keys)


def _tier_section(analysis: TraceAnalysis, tier: str) -> list[Child]:
    """Return a tier's heading, and its chart unless the tier was never used."""
    ranks = analysis.ranks
    end = max(max(rank.until for rank in ranks), 1)
    has_budget = tier != "disk"

    def by_column(field: str) -> list[tuple[int, ...]]:
        """Return, for each column of the chart, every rank's peak in it."""
        by_rank = [
            _column_peaks(analysis.trace.memory_samples[rank.rank], field, rank.until, end)
            for rank in ranks
        ]
        return list(zip(*by_rank, strict=True))

    lines: dict[str, Sequence[float]] = {}
    budget = 0
    if has_budget:
        lines["taken"] = [max(column) for column in by_column(f"{tier}_taken")]
        budget = max(getattr(rank, f"{tier}_budget") for rank in ranks)
    used = by_column(tier)
    lines["mean"] = [fmean(column) for column in used]
    lines["most"] = [max(column) for column in used]

    highest = max(map(max, lines.values()))
    # The pools count their peaks themselves, and so miss none between two samples.
    peak = max(highest, *(rank.counts.get(f"peak_{tier}_bytes", 0) for rank in ranks))
    caption = f"at most {format_size(peak)}" if peak else "not used"
    if peak and len(ranks) > 1:
        caption += " a rank"
    if has_budget:
        caption += f", of a budget of {format_size(budget)}"
    heading = tag("h3", tier.capitalize(), tag("span.note", f" {caption}"))
    if not highest:
        return [heading]
    return [heading, _chart(f"{tier}: {caption}", lines, budget, end)]


def _column_peaks(samples: list[MemorySample], field: str, until: int, end: int) -> list[int]:
    """Return a field's peak in each column of a chart that runs to the time ``end``.

    A sample holds until the next one, and the last one until the time ``until``.
    """

    def column_at(time: int) -> int:
        return min(time * _COLUMNS // end, _COLUMNS - 1)

    peaks = [0] * _COLUMNS
    times = [*(sample.time for sample in samples), until]
    for sample, next_time in zip(samples, times[1:], strict=True):
        for column in range(column_at(sample.time), column_at(next_time) + 1):
            peaks[column] = max(peaks[column], getattr(sample, field))
    return peaks


def _chart(label: str, lines: dict[str, Sequence[float]], budget: int, end: int) -> Element:
    """Return an SVG chart of bytes over time, with a step line for each of ``lines``."""
    highest = max(map(max, lines.values()))
    shows_budget = 0 < budget <= 4 * highest  # A distant budget would flatten the lines.
    top = max(highest, budget) if shows_budget else highest
    height = _TOP + _HEIGHT + _BOTTOM

    def y(nbytes: float) -> float:
        return round(_TOP + _HEIGHT * (1 - nbytes / top), 1)

    def rule(kind: str, nbytes: float) -> Element:
        return tag(f"line.{kind}", x1=0, x2="100%", y1=y(nbytes), y2=y(nbytes))

    def step_line(name: str, values: Sequence[float]) -> Element:
        path = f"M0 {y(values[0])}"
        for column in range(1, _COLUMNS):
            if values[column] != values[column - 1]:
                path += f"H{column}V{y(values[column])}"
        path += f"H{_COLUMNS}"
        if name == "mean":  # This one is a filled area.
            path += f"V{y(0)}H0Z"
        return tag(f"path.{name}", d=path)

    def time_label(seconds: float) -> Element:
        kind = "text.middle" if seconds else "text"
        return tag(kind, duration(seconds), x=f"{seconds * 1e8 / end:.2f}%", y=height - 5)

    # The lines stretch with the page in an SVG of their own, so that the labels do not.
    plot = tag(
        "svg",
        *(step_line(name, values) for name, values in lines.items()),
        viewBox=f"0 0 {_COLUMNS} {height}",
        preserveAspectRatio="none",
    )
    labelled_sizes = (top, top / 2)
    return tag(
        "svg.chart",
        *(rule("grid", nbytes) for nbytes in (*labelled_sizes, 0)),
        plot,
        rule("budget", budget) if shows_budget else None,
        *(tag("text", format_size(nbytes), x=0, y=y(nbytes) - 5) for nbytes in labelled_sizes),
        *map(time_label, _ticks(end / 1e6)),
        width="100%",
        height=height,
        role="img",
        aria_label=label,
    )


def _ticks(seconds: float) -> list[float]:
    """Return up to seven round times for an axis that is ``seconds`` long."""
    if seconds >= 5 * 3600:
        unit = 3600
    elif seconds >= 5 * 60:
        unit = 60
    else:
        unit = 1
    power = unit * 10.0 ** math.floor(math.log10(seconds / unit / 6))
    step = next(power * n for n in (1, 2, 5, 10) if seconds / (power * n) <= 6)
    return [step * n for n in range(7) if step * n <= 0.96 * seconds]
