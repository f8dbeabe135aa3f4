"""Names the likely bottleneck of a job, with the evidence and a remedy."""

from dataclasses import dataclass

from spanmem.config import format_size
from spanmem.profiling.categories import JOB, TimeCategory
from spanmem.profiling.records import RankSummary
from spanmem.profiling.report.analysis import RankSkew, TraceAnalysis
from spanmem.profiling.report.formatting import counted, duration, listed, percent

# A category is the bottleneck if it has this share of the time.
_DOMINANT = 0.35
# Skew is the bottleneck if even work would save this share of the job.
_SKEWED = 0.2
# This share is enough where no category is dominant, and is worth a mention where one is.
_SOMEWHAT_SKEWED = 0.1
# A rank that received so many times the average probably has a frequent key.
_UNEVEN_BYTES = 1.5
_SHORTEST_SECONDS = 0.01

_ADVICE = {
    TimeCategory.YOURS: (
        "A Python profiler such as py-spy will show where. Imports and other libraries' work count"
        " here too."
    ),
    TimeCategory.OPERATORS: (
        "Filter rows and select columns before joins, groups and sorts, and persist what several "
        "actions share."
    ),
    TimeCategory.SHUFFLE: (
        "Drop the columns that are not needed before shuffling, and insert large batches."
    ),
    TimeCategory.FILES: (
        "Use fewer columns, Parquet rather than text, more cores or faster storage."
    ),
    TimeCategory.SPILL: ("Raise device_memory, or spread the data over more GPUs."),
    TimeCategory.DISK: ("Raise host_memory, add hosts, or put spill_dir on a faster disk."),
    TimeCategory.COMPRESSION: ("Try compress=False, or raise the budgets so that less may spill."),
    TimeCategory.TRAFFIC: (
        "Send fewer columns, in fewer and larger calls, and check under Traffic that the bytes "
        "took the lane that you expect."
    ),
    TimeCategory.STORES: (
        "Pass more ids a call, keep the rows on the device or behind a cache, and try check=False."
    ),
    TimeCategory.SAMPLING: (
        "Try smaller fanouts or larger batches, and keep the graph on the device."
    ),
    TimeCategory.COMPILING: (
        "Kernels are compiled once and then cached, and each process loads them once. Profile a "
        "second run, or keep the ranks in a Session."
    ),
    TimeCategory.WAITING: (
        "No rank is much busier than the rest overall. So either they take turns to be slow, or "
        "the calls are many and small; Perfetto shows which."
    ),
}
_IDLE_ADVICE = "The actors were waiting for something outside spanmem."


@dataclass(frozen=True)
class BottleneckDiagnosis:
    """The three paragraphs at the top of a report."""

    headline: str
    evidence: str
    advice: str = ""


def diagnose(analysis: TraceAnalysis) -> BottleneckDiagnosis:
    """Return the likely bottleneck: skew, or else the category that took the most time."""
    if analysis.length < _SHORTEST_SECONDS:
        evidence = f"The trace covers {duration(analysis.length)} of work."
        return BottleneckDiagnosis("There is too little here to name a bottleneck.", evidence)
    category, seconds = next(iter(analysis.means.items()))
    dominates = seconds >= _DOMINANT * analysis.mean_length
    skew = analysis.skew()
    gain = skew.gain / analysis.length if skew else 0
    if skew and gain >= (_SKEWED if dominates else _SOMEWHAT_SKEWED):
        return _diagnose_skew(analysis, skew)

    evidence = (
        f"{percent(seconds, analysis.mean_length)} of the time, {duration(seconds)} a rank, went "
        f"to {category.value}{_describe_largest_span(analysis, category, analysis.ranks)}."
    )
    evidence += _describe_bytes_moved(analysis, category)
    evidence += _describe_runners_up(analysis)
    if skew and gain >= _SOMEWHAT_SKEWED:
        evidence += f" Skew, on rank {skew.busiest.rank}, costs up to {gain:.0%} of the job too."

    advice = _ADVICE.get(category, "")
    if category is TimeCategory.WAITING and analysis.trace.size == 1:
        advice = _IDLE_ADVICE
    if not dominates:
        return BottleneckDiagnosis("No one thing is the bottleneck.", evidence, advice)
    return BottleneckDiagnosis(f"The likely bottleneck is {category.value}.", evidence, advice)


def _describe_runners_up(analysis: TraceAnalysis) -> str:
    """Return a sentence on the second and third categories, if they took 5% of the time."""
    whole = analysis.mean_length
    shares = []
    for category, seconds in list(analysis.means.items())[1:3]:
        if seconds >= whole / 20:
            shares.append(f"{category.value} ({percent(seconds, whole)})")
    if not shares:
        return ""
    verb = "come" if len(shares) > 1 else "comes"
    return f" Next {verb} {listed(shares)}."


def _diagnose_skew(analysis: TraceAnalysis, skew: RankSkew) -> BottleneckDiagnosis:
    """Return the diagnosis of a job in which one rank had much more to do than the others."""
    rank = skew.busiest
    count = len(analysis.ranks)
    others = "others on average" if count > 2 else "other"
    own = analysis.shares[rank.rank]
    working = (category for category in TimeCategory if category is not TimeCategory.WAITING)
    category = max(working, key=lambda category: own[category] - analysis.means[category])
    evidence = (
        f"Rank {rank.rank} worked for {duration(skew.seconds)}, and the "
        f"{others} for {duration(skew.others)}. Its extra "
        f"time went mostly to {category.value}{_describe_largest_span(analysis, category, [rank])}."
    )
    advice = f"Even shares could save up to {duration(skew.gain)} of {duration(analysis.length)}."
    received = rank.counts.get("received_bytes", 0)
    all_received = analysis.count("received_bytes")
    if received * count > _UNEVEN_BYTES * all_received:
        evidence += f" It received {percent(received, all_received)} of the bytes that were sent."
        advice += (
            " All rows of a key go to one rank, so look for a frequent key, null included, or "
            "for too few partitions."
        )
    elif category is TimeCategory.FILES:
        advice += " Cut the input into more files or row groups, of like sizes."
    else:
        advice += " Give the ranks equal work, or see whether that rank's host is slow or shared."
    return BottleneckDiagnosis(
        f"The likely bottleneck is skew, on rank {rank.rank}.", evidence, advice
    )


def _describe_largest_span(
    analysis: TraceAnalysis, category: TimeCategory, ranks: list[RankSummary]
) -> str:
    """Return a clause on the span that took most of a category's time on these ranks."""
    totals = analysis.totals(category, ranks)
    if not totals:
        return ""
    largest = totals[0]
    share = percent(largest.share, sum(total.share for total in totals))
    if largest.name == JOB:
        return f", {share} of that in the job's own body" if len(totals) > 1 else ""
    calls = counted(round(largest.calls / len(ranks)) or 1, "call")
    if len(ranks) > 1:
        calls += " a rank"
    return f", {share} of that in “{largest.label}” ({calls})"


def _describe_bytes_moved(analysis: TraceAnalysis, category: TimeCategory) -> str:
    """Return a sentence on the bytes behind a category's time, or nothing if it moves none."""
    if category is TimeCategory.DISK:
        folders = listed(list(dict.fromkeys(rank.spill_dir for rank in analysis.ranks)))
        return f" {format_size(analysis.count('spilled_to_disk_bytes'))} spilled to {folders}."
    if category is TimeCategory.SPILL:
        return f" {format_size(analysis.count('spilled_to_host_bytes'))} left the device."
    if category is TimeCategory.TRAFFIC:
        return f" The ranks sent {format_size(analysis.count('sent_bytes'))}."
    return ""
