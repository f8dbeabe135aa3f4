"""Renders the two sections on time: by phase, and by rank."""

from xml.etree.ElementTree import Element

from spanmem.config import format_size
from spanmem.profiling.categories import JOB, TimeCategory
from spanmem.profiling.records import RankSummary
from spanmem.profiling.report.analysis import TraceAnalysis, sum_totals
from spanmem.profiling.report.formatting import duration, percent
from spanmem.profiling.report.markup import Child, row, table, tag

_MAX_PHASES = 6  # of a category
_MAX_BARS = 64
_MAX_TALL_BARS = 16


def _bar(category: TimeCategory, seconds: float, whole: float) -> Element:
    title = f"{category.value}: {duration(seconds)}"
    width = 100 * seconds / whole if whole else 0
    return tag(f"i.{category.name.lower()}", style=f"width:{width:.2f}%", title=title)


def _legend_key(category: TimeCategory) -> Element:
    return tag("span.key", tag(f"i.{category.name.lower()}"), category.value)


def by_phase(analysis: TraceAnalysis) -> list[Child]:
    """Return a table of the categories of time, with the largest spans of each."""
    whole = analysis.mean_length
    count = len(analysis.ranks)
    largest = max(analysis.means.values())

    def cells(category: TimeCategory, seconds: float) -> tuple[Child, ...]:
        return (
            tag("div.bar", _bar(category, seconds, largest)),
            percent(seconds, whole),
            duration(seconds),
        )

    rows = []
    for category, seconds in analysis.means.items():
        totals = analysis.totals(category)
        if totals:
            rows.append(
                row(_legend_key(category), *cells(category, seconds), "", "", kind="tr.kind")
            )
        if len(totals) > _MAX_PHASES:
            rest = totals[_MAX_PHASES - 1 :]
            totals[_MAX_PHASES - 1 :] = [sum_totals(f"{len(rest):,} others", "", rest)]
        for total in totals:
            label = f"{total.label}, outside all other spans" if total.name == JOB else total.label
            calls = f"{total.calls:,}"
            spans_length = duration(total.seconds / count)
            rows.append(
                row(
                    label,
                    *cells(category, total.share / count),
                    calls,
                    spans_length,
                    kind="tr.phase",
                )
            )
    note = (
        "Each moment of a rank goes in equal parts to its threads that are at work in spanmem, or "
        "if there is none, to your code or to waiting. So the shares add up to the job. “Spans” "
        "is their whole length instead, with those inside them, summed over threads. Times are "
        "for the average rank, and calls are of all ranks."
    )
    if analysis.on_gpu:
        note += (
            " These are the host's times, not the GPU's. A kernel or a copy is only queued, so its "
            "time shows in whichever later span waits for it. Nsight Systems shows the GPU's side."
        )
    headings = ["Phase", "", "Share", "Time", "Calls", "Spans"]
    return [tag("div.phases", table(headings, rows)), tag("p.note", note)]


def by_rank(analysis: TraceAnalysis) -> list[Child]:
    """Return a sentence on skew, a bar of time for each rank, and a table of their figures."""
    ranks = analysis.ranks
    skew = analysis.skew()
    if skew:
        text = (
            f"Rank {skew.busiest.rank} was the busiest, at {duration(skew.seconds)} against the "
            f"others' {duration(skew.others)}. Even shares could save up to "
            f"{percent(skew.gain, analysis.length)} of the job."
        )
    elif analysis.trace.size == 1:
        text = "There is one rank, so there is no skew."
    else:
        text = "Too few ranks finished to compare them."
    shown = ranks
    if len(ranks) > _MAX_BARS:
        by_work = sorted(ranks, key=analysis.busy)
        half = _MAX_BARS // 2
        shown = sorted(by_work[:half] + by_work[-half:], key=lambda rank: rank.rank)
        text += f" These are the {half} busiest ranks, and the {half} least busy."
    cells = []
    for rank in shown:
        shares = analysis.shares[rank.rank]
        categories = [category for category in analysis.means if shares[category]]
        categories.sort(key=lambda category: category is TimeCategory.WAITING)  # Waiting is last.
        name = "b" if skew and rank is skew.busiest else "span"
        cells += [
            tag(name, f"rank {rank.rank}"),
            tag(
                "div.bar",
                *(_bar(category, shares[category], analysis.length) for category in categories),
            ),
            tag(name, f"{duration(analysis.busy(rank))} busy"),
        ]
    return [
        tag("p", text),
        tag(
            "p.keys",
            *(_legend_key(category) for category, seconds in analysis.means.items() if seconds),
        ),
        tag("div.ranks.many" if len(shown) > _MAX_TALL_BARS else "div.ranks", *cells),
        tag("details", tag("summary", "Each rank's figures"), _rank_table(analysis)),
    ]


def _rank_table(analysis: TraceAnalysis) -> Element:
    columns = {"Sent": "sent_bytes", "Received": "received_bytes"}
    if analysis.on_gpu:
        columns |= {"Device peak": "peak_device_bytes", "To host": "spilled_to_host_bytes"}
    columns |= {"Host peak": "peak_host_bytes", "To disk": "spilled_to_disk_bytes"}

    def figures(rank: RankSummary) -> Element:
        times = analysis.busy(rank), analysis.shares[rank.rank][TimeCategory.WAITING]
        sizes = (format_size(rank.counts.get(name, 0)) for name in columns.values())
        return row(f"{rank.rank} on {rank.host}", *map(duration, times), *sizes)

    return table(["Rank", "Busy", "Waiting", *columns], map(figures, analysis.ranks))
