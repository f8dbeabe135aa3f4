"""Sums a trace's totals over its ranks, for the report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from spanmem.profiling.categories import JOB, TimeCategory, category_of
from spanmem.profiling.records import RankSummary, SpanTotal, Trace
from spanmem.profiling.report.formatting import duration, listed


@dataclass(frozen=True)
class RankSkew:
    """How unevenly the ranks worked.

    The ``busiest`` rank worked for ``seconds``, and the rest for ``others`` on average. ``gain`` is
    the seconds that an even share would save that rank.
    """

    busiest: RankSummary
    seconds: float
    others: float
    gain: float


class TraceAnalysis:
    """The figures of a trace that the sections of a report share."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.ranks = trace.summaries
        self.on_gpu = any(rank.gpu for rank in self.ranks)

        self.shares = {rank.rank: self._seconds_by_category(rank) for rank in self.ranks}
        """Each rank's seconds in each category."""
        self.length = max(sum(shares.values()) for shares in self.shares.values())
        """The longest time that any rank spent in jobs."""

        means = {}
        for category in TimeCategory:
            means[category] = fmean(shares[category] for shares in self.shares.values())
        self.means = dict(sorted(means.items(), key=lambda item: -item[1]))
        """The average rank's seconds in each category, from the largest down."""
        self.mean_length = sum(means.values())

        totals = [total for rank in self.ranks for total in rank.totals]
        job_names = [total.detail for total in totals if total.name == JOB and total.detail]
        self.jobs = list(dict.fromkeys(job_names))

    def _seconds_by_category(self, rank: RankSummary) -> dict[TimeCategory, float]:
        seconds = dict.fromkeys(TimeCategory, 0.0)
        for total in rank.totals:
            seconds[category_of(total.name, self.on_gpu)] += total.share
        return seconds

    def busy(self, rank: RankSummary) -> float:
        """Return the seconds in which a rank was not waiting."""
        shares = self.shares[rank.rank]
        return sum(shares[category] for category in shares if category is not TimeCategory.WAITING)

    def count(self, name: str) -> int:
        """Return a field of `Stats`, summed over the ranks."""
        return sum(rank.counts.get(name, 0) for rank in self.ranks)

    def totals(
        self, category: TimeCategory, ranks: Iterable[RankSummary] | None = None
    ) -> list[SpanTotal]:
        """Return a category's totals, summed over some ranks or all, largest share first."""
        by_label: defaultdict[tuple[str, str], list[SpanTotal]] = defaultdict(list)
        for rank in ranks or self.ranks:
            for total in rank.totals:
                if category_of(total.name, self.on_gpu) is category:
                    by_label[total.name, total.detail].append(total)
        sums = [sum_totals(name, detail, totals) for (name, detail), totals in by_label.items()]
        return sorted(sums, key=lambda total: -total.share)

    def skew(self) -> RankSkew | None:
        """Compare the busiest rank with the others. Returns None if no other has finished.

        A rank whose record stops early may only seem to have had less to do, so it is left out.
        """
        busiest = max(self.ranks, key=self.busy)
        finished = [rank for rank in self.ranks if rank is not busiest and not rank.running]
        if not finished:
            return None
        seconds = self.busy(busiest)
        others = [self.busy(rank) for rank in finished]
        even_share = fmean([seconds, *others])
        return RankSkew(busiest, seconds=seconds, others=fmean(others), gain=seconds - even_share)

    def warnings(self) -> list[str]:
        """Return a sentence for each failure, and for the ranks that are unfinished or missing."""
        warnings = [f"Failed: {failure}" for failure in self.trace.failures]
        running = [rank for rank in self.ranks if rank.running]
        if running:
            names = _name_ranks([rank.rank for rank in running])
            first_stop = duration(min(rank.until for rank in running) / 1e6)
            when = f"the first at {first_stop}" if len(running) > 1 else f"at {first_stop}"
            warnings.append(
                f"Unfinished: the record of {names} stops in the middle of a job, {when}."
            )
        missing = sorted(set(range(self.trace.size)) - self.shares.keys())
        if missing:
            warnings.append(f"Missing: nothing is known of {_name_ranks(missing)}.")
        return warnings


def sum_totals(name: str, detail: str, totals: list[SpanTotal]) -> SpanTotal:
    """Return the sum of several totals, under a new name."""
    return SpanTotal(
        name=name,
        detail=detail,
        calls=sum(total.calls for total in totals),
        seconds=sum(total.seconds for total in totals),
        share=sum(total.share for total in totals),
    )


def _name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {listed(list(map(str, ranks)), limit=6)}"
