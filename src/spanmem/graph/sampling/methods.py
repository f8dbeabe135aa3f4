"""The sampling methods of both kinds of graph. docs/sampling.md is the manual."""

from typing import Any

from spanmem.graph.sampling.inputs.request import SampleArguments
from spanmem.graph.sampling.results import Block, Sample
from spanmem.graph.sampling.sampler import NeighbourSampler


class Sampling:
    sampler: NeighbourSampler
    """Internal: draws the samples."""

    def sample(
        self,
        seeds: Any,
        fanouts: Any = (15, 10, 5),
        seed: int | None = None,
        weighted: bool = False,
        replace: bool = False,
        seed_times: Any = None,
        *,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        strict_time: bool = False,
        time_window: float | None = None,
        exclude_links: Any = None,
        edge_ids: bool = True,
        check: bool = True,
    ) -> Sample:
        """The subgraph of up to so many in-edges for each node that the hop before added.

        A fanout of -1 takes all. With ``seed_times``, no edge is later than its seed, and each seed
        has a ``disjoint`` subgraph. Results are of the seeds' library, on their device and stream.

        With ``strict_time`` an edge must be earlier than its seed, and with ``time_window`` at most
        so much earlier. ``exclude_links`` is ``(src, dst)``, or a dict of those by edge type. No
        edge from ``src[i]`` to ``dst[i]`` is drawn, and others are drawn in its place.

        All ranks call this together, unless a mapped layout was asked for by name. Without
        ``check``, a bad argument may raise on its own rank alone.
        """
        drawing = seed, weighted, replace, seed_times, disjoint, temporal_strategy, edge_ids
        filters = strict_time, time_window, exclude_links
        given = SampleArguments(seeds, fanouts, *drawing, *filters, blocks=False)
        sample: Sample = self.sampler.sample(given, check)
        return sample

    def sample_blocks(
        self,
        seeds: Any,
        fanouts: Any = (15, 10, 5),
        seed: int | None = None,
        weighted: bool = False,
        replace: bool = False,
        seed_times: Any = None,
        *,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        strict_time: bool = False,
        time_window: float | None = None,
        exclude_links: Any = None,
        edge_ids: bool = True,
        check: bool = True,
    ) -> list[Block]:
        """Like `sample`, but each hop draws anew for all nodes so far.

        Gives a block for each layer of a model, so the seeds' hop, ``fanouts[0]``, comes last.
        """
        drawing = seed, weighted, replace, seed_times, disjoint, temporal_strategy, edge_ids
        filters = strict_time, time_window, exclude_links
        given = SampleArguments(seeds, fanouts, *drawing, *filters, blocks=True)
        blocks: list[Block] = self.sampler.sample(given, check)
        return blocks
