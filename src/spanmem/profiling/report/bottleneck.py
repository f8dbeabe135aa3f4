"""The likely bottleneck, in words."""

from dataclasses import dataclass

from spanmem.config import format_size
from spanmem.profiling.categories import JOB, TimeCategory
from spanmem.profiling.records import RankSummary
from spanmem.profiling.report.analysis import RankSkew, TraceAnalysis
from spanmem.profiling.report.formatting import counted, duration, listed, percent

_DOMINANT = 0.35  # of the time, for a kind to be the verdict
_SKEWED = 0.2  # of the job that even work would save, for skew to be it
_SOMEWHAT_SKEWED = 0.1  # the same, where no kind is dominant
_SHORTEST_SECONDS = 0.01
_UNEVEN_BYTES = 1.5

_ADVICE = {
    TimeCategory.YOURS: "A Python profiler such as py-spy will show where. Imports and other libraries' "
    "work count here too.",
    TimeCategory.OPERATORS: "Filter rows and select columns before joins, groups and sorts, and persist "
    "what several actions share.",
    TimeCategory.SHUFFLE: "Drop the columns that are not needed before shuffling, and insert large "
    "batches.",
    TimeCategory.FILES: "Use fewer columns, Parquet rather than text, more cores or faster storage.",
    TimeCategory.SPILL: "Raise device_memory, or spread the data over more GPUs.",
    TimeCategory.DISK: "Raise host_memory, add hosts, or put spill_dir on a faster disk.",
    TimeCategory.COMPRESSION: "Try compress=False, or raise the budgets so that less may spill.",
    TimeCategory.TRAFFIC: "Send fewer columns, in fewer and larger calls, and check under Traffic that "
    "the bytes took the lane that you expect.",
    TimeCategory.STORES: "Pass more ids a call, keep the rows on the device or behind a cache, and try "
    "check=False.",
    TimeCategory.SAMPLING: "Try smaller fanouts or larger batches, and keep the graph on the device.",
    TimeCategory.COMPILING: "Kernels are compiled once and then cached, and each process loads them once. "
    "Profile a second run, or keep the ranks in a Session.",
    TimeCategory.WAITING: "No rank is much busier than the rest overall. So either they take turns to be "
    "slow, or the calls are many and small; Perfetto shows which.",
}
_IDLE = "The actors were waiting for something outside spanmem."


@dataclass(frozen=True)
class BottleneckDiagnosis:
    headline: str
    evidence: str
    advice: str = ""


def diagnose(findings: TraceAnalysis) -> BottleneckDiagnosis:
    if findings.length < _SHORTEST_SECONDS:
        evidence = f"The trace covers {duration(findings.length)} of work."
        return BottleneckDiagnosis("There is too little here to name a bottleneck.", evidence)
    (kind, seconds), *rest = findings.means.items()
    whole, skew = findings.mean_length, findings.skew()
    dominates, gain = seconds >= _DOMINANT * whole, skew.gain / findings.length if skew else 0
    if skew and gain >= (_SKEWED if dominates else _SOMEWHAT_SKEWED):
        return _on_skew(findings, skew)
    shares = [f"{other.value} ({percent(n, whole)})" for other, n in rest[:2] if n >= whole / 20]
    evidence = (
        f"{percent(seconds, whole)} of the time, {duration(seconds)} a rank, went to {kind.value}"
        f"{_above_all(findings, kind, findings.ranks)}.{_amounts(findings, kind)}"
        + f" Next {'come' if shares[1:] else 'comes'} {listed(shares)}."
        * bool(shares)
    )
    if skew and gain >= _SOMEWHAT_SKEWED:
        evidence += f" Skew, on rank {skew.busiest.rank}, costs up to {gain:.0%} of the job too."
    advice = (
        _IDLE
        if kind is TimeCategory.WAITING and findings.trace.size == 1
        else _ADVICE.get(kind, "")
    )
    if not dominates:
        return BottleneckDiagnosis("No one thing is the bottleneck.", evidence, advice)
    return BottleneckDiagnosis(f"The likely bottleneck is {kind.value}.", evidence, advice)


def _on_skew(findings: TraceAnalysis, skew: RankSkew) -> BottleneckDiagnosis:
    rank, count = skew.busiest, len(findings.ranks)
    own = findings.shares[rank.rank]
    working = (kind for kind in TimeCategory if kind is not TimeCategory.WAITING)
    kind = max(working, key=lambda kind: own[kind] - findings.means[kind])
    evidence = (
        f"Rank {rank.rank} worked for {duration(skew.seconds)}, and the "
        f"{'others on average' if count > 2 else 'other'} for {duration(skew.others)}. Its extra "
        f"time went mostly to {kind.value}{_above_all(findings, kind, [rank])}."
    )
    advice = f"Even shares could save up to {duration(skew.gain)} of {duration(findings.length)}."
    received, everyones = rank.counts.get("received_bytes", 0), findings.count("received_bytes")
    if received * count > _UNEVEN_BYTES * everyones:
        evidence += f" It received {percent(received, everyones)} of the bytes that were sent."
        advice += (
            " All rows of a key go to one rank, so look for a frequent key, null included, or "
            "for too few partitions."
        )
    elif kind is TimeCategory.FILES:
        advice += " Cut the input into more files or row groups, of like sizes."
    else:
        advice += " Give the ranks equal work, or see whether that rank's host is slow or shared."
    return BottleneckDiagnosis(
        f"The likely bottleneck is skew, on rank {rank.rank}.", evidence, advice
    )


def _above_all(findings: TraceAnalysis, kind: TimeCategory, ranks: list[RankSummary]) -> str:
    if not (totals := findings.totals(kind, ranks)):
        return ""
    top, whole = totals[0], sum(total.share for total in totals)
    if top.name == JOB:
        return f", {percent(top.share, whole)} of that in the job's own body" * bool(totals[1:])
    calls = counted(round(top.calls / len(ranks)) or 1, "call") + " a rank" * (len(ranks) > 1)
    return f", {percent(top.share, whole)} of that in “{top.label}” ({calls})"


def _amounts(findings: TraceAnalysis, kind: TimeCategory) -> str:
    if kind is TimeCategory.DISK:
        folders = listed(list(dict.fromkeys(rank.spill_dir for rank in findings.ranks)))
        return f" {format_size(findings.count('spilled_to_disk_bytes'))} spilled to {folders}."
    if kind is TimeCategory.SPILL:
        return f" {format_size(findings.count('spilled_to_host_bytes'))} left the device."
    if kind is TimeCategory.TRAFFIC:
        return f" The ranks sent {format_size(findings.count('sent_bytes'))}."
    return ""
