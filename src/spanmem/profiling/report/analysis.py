"""What a trace's totals come to, over all its ranks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from spanmem.profiling.categories import JOB, TimeCategory, category_of
from spanmem.profiling.records import RankSummary, SpanTotal, Trace
from spanmem.profiling.report.formatting import duration, listed


@dataclass(frozen=True)
class RankSkew:
    """In seconds: how long the ``busiest`` rank worked, and the ``others`` did on average.

    ``gain`` is what an even share would save that rank.
    """

    busiest: RankSummary
    seconds: float
    others: float
    gain: float


class TraceAnalysis:
    """``shares`` has each rank's seconds by kind. ``length`` is the longest rank's time in jobs."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.ranks = trace, trace.summaries
        self.on_gpu = any(rank.gpu for rank in self.ranks)
        self.shares = {rank.rank: dict.fromkeys(TimeCategory, 0.0) for rank in self.ranks}
        for rank in self.ranks:
            for total in rank.totals:
                self.shares[rank.rank][category_of(total.name, self.on_gpu)] += total.share
        self.length = max(sum(shares.values()) for shares in self.shares.values())
        means = {
            kind: fmean(shares[kind] for shares in self.shares.values()) for kind in TimeCategory
        }
        self.means = dict(sorted(means.items(), key=lambda item: -item[1]))
        """Seconds a rank, from the largest kind down."""
        self.mean_length = sum(means.values())
        jobs = (t.detail for rank in self.ranks for t in rank.totals if t.name == JOB)
        self.jobs = list(dict.fromkeys(filter(None, jobs)))

    def busy(self, rank: RankSummary) -> float:
        return sum(
            n for kind, n in self.shares[rank.rank].items() if kind is not TimeCategory.WAITING
        )

    def count(self, name: str) -> int:
        """A field of `Stats`, summed."""
        return sum(rank.counts.get(name, 0) for rank in self.ranks)

    def totals(
        self, kind: TimeCategory, ranks: Iterable[RankSummary] | None = None
    ) -> list[SpanTotal]:
        """Summed over ranks, from the largest share down."""
        alike: defaultdict[tuple[str, str], list[SpanTotal]] = defaultdict(list)
        for total in (total for rank in ranks or self.ranks for total in rank.totals):
            if category_of(total.name, self.on_gpu) is kind:
                alike[total.name, total.detail].append(total)
        sums = (summed(*key, same) for key, same in alike.items())
        return sorted(sums, key=lambda total: -total.share)

    def skew(self) -> RankSkew | None:
        """A rank whose record stops early may only seem to have had less to do."""
        busiest = max(self.ranks, key=self.busy)
        others = [self.busy(r) for r in self.ranks if r is not busiest and not r.running]
        if not others:
            return None
        most = self.busy(busiest)
        return RankSkew(busiest, most, fmean(others), most - fmean([most, *others]))

    def warnings(self) -> list[str]:
        found = [f"Failed: {failure}" for failure in self.trace.failures]
        if running := [rank for rank in self.ranks if rank.running]:
            stops = duration(min(rank.until for rank in running) / 1e6)
            found.append(
                f"Unfinished: the record of {_ranks([rank.rank for rank in running])} stops in "
                f"the middle of a job, {'the first ' * (len(running) > 1)}at {stops}."
            )
        if missing := sorted(set(range(self.trace.size)) - self.shares.keys()):
            found.append(f"Missing: nothing is known of {_ranks(missing)}.")
        return found


def summed(name: str, detail: str, totals: list[SpanTotal]) -> SpanTotal:
    calls, seconds = sum(t.calls for t in totals), sum(t.seconds for t in totals)
    return SpanTotal(name, detail, calls, seconds, sum(t.share for t in totals))


def _ranks(numbers: list[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {listed(list(map(str, numbers)), 6)}"
