"""The sections on time: by phase, and by rank."""

from xml.etree.ElementTree import Element

from spanmem.config import format_size
from spanmem.profiling.categories import JOB, TimeCategory
from spanmem.profiling.records import RankSummary
from spanmem.profiling.report.analysis import TraceAnalysis, summed
from spanmem.profiling.report.formatting import duration, percent
from spanmem.profiling.report.markup import Child, row, table, tag

_MOST_PHASES = 6  # of a kind
_MOST_BARS = 64
_TALL_BARS = 16


def _bar(kind: TimeCategory, seconds: float, whole: float) -> Element:
    title = f"{kind.value}: {duration(seconds)}"
    width = 100 * seconds / whole if whole else 0
    return tag(f"i.{kind.name.lower()}", style=f"width:{width:.2f}%", title=title)


def _key(kind: TimeCategory) -> Element:
    return tag("span.key", tag(f"i.{kind.name.lower()}"), kind.value)


def by_phase(findings: TraceAnalysis) -> list[Child]:
    whole, count, rows = findings.mean_length, len(findings.ranks), []
    largest = max(findings.means.values())

    def cells(kind: TimeCategory, seconds: float) -> tuple[Child, ...]:
        return (
            tag("div.bar", _bar(kind, seconds, largest)),
            percent(seconds, whole),
            duration(seconds),
        )

    for kind, seconds in findings.means.items():
        if totals := findings.totals(kind):
            rows.append(row(_key(kind), *cells(kind, seconds), "", "", kind="tr.kind"))
        if len(totals) > _MOST_PHASES:
            rest = totals[_MOST_PHASES - 1 :]
            totals[_MOST_PHASES - 1 :] = [summed(f"{len(rest):,} others", "", rest)]
        for total in totals:
            label = f"{total.label}, outside all other spans" if total.name == JOB else total.label
            more = f"{total.calls:,}", duration(total.seconds / count)
            rows.append(row(label, *cells(kind, total.share / count), *more, kind="tr.phase"))
    note = (
        "Each moment of a rank goes in equal parts to its threads that are at work in spanmem, or "
        "if there is none, to your code or to waiting. So the shares add up to the job. “Spans” "
        "is their whole length instead, with those inside them, summed over threads. Times are "
        "for the average rank, and calls are of all ranks."
    )
    if findings.on_gpu:
        note += (
            " These are the host's times, not the GPU's. A kernel or a copy is only queued, so its "
            "time shows in whichever later span waits for it. Nsight Systems shows the GPU's side."
        )
    headings = ["Phase", "", "Share", "Time", "Calls", "Spans"]
    return [tag("div.phases", table(headings, rows)), tag("p.note", note)]


def by_rank(findings: TraceAnalysis) -> list[Child]:
    ranks, skew = findings.ranks, findings.skew()
    if skew:
        words = (
            f"Rank {skew.busiest.rank} was the busiest, at {duration(skew.seconds)} against the "
            f"others' {duration(skew.others)}. Even shares could save up to "
            f"{percent(skew.gain, findings.length)} of the job."
        )
    elif findings.trace.size == 1:
        words = "There is one rank, so there is no skew."
    else:
        words = "Too few ranks finished to compare them."
    shown = ranks
    if len(ranks) > _MOST_BARS:
        by_work, half = sorted(ranks, key=findings.busy), _MOST_BARS // 2
        shown = sorted(by_work[:half] + by_work[-half:], key=lambda rank: rank.rank)
        words += f" These are the {half} busiest ranks, and the {half} least busy."
    cells = []
    for rank in shown:
        shares = findings.shares[rank.rank]
        kinds = sorted(
            filter(shares.get, findings.means), key=lambda kind: kind is TimeCategory.WAITING
        )
        name = "b" if skew and rank is skew.busiest else "span"
        cells += [
            tag(name, f"rank {rank.rank}"),
            tag("div.bar", *(_bar(kind, shares[kind], findings.length) for kind in kinds)),
            tag(name, f"{duration(findings.busy(rank))} busy"),
        ]
    return [
        tag("p", words),
        tag("p.keys", *(_key(kind) for kind, seconds in findings.means.items() if seconds)),
        tag("div.ranks" + ".many" * (len(shown) > _TALL_BARS), *cells),
        tag("details", tag("summary", "Each rank's figures"), _figures(findings)),
    ]


def _figures(findings: TraceAnalysis) -> Element:
    columns = {"Sent": "sent_bytes", "Received": "received_bytes"}
    if findings.on_gpu:
        columns |= {"Device peak": "peak_device_bytes", "To host": "spilled_to_host_bytes"}
    columns |= {"Host peak": "peak_host_bytes", "To disk": "spilled_to_disk_bytes"}

    def figures(rank: RankSummary) -> Element:
        times = findings.busy(rank), findings.shares[rank.rank][TimeCategory.WAITING]
        sizes = (format_size(rank.counts.get(name, 0)) for name in columns.values())
        return row(f"{rank.rank} on {rank.host}", *map(duration, times), *sizes)

    return table(["Rank", "Busy", "Waiting", *columns], map(figures, findings.ranks))
