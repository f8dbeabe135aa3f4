"""What both kinds of graph share: sampling, and closing what they own.

docs/sampling.md is the manual.
"""

from abc import abstractmethod
from typing import Any

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.graph.sampling import links
from spanmem.graph.sampling.inputs.request import SampleArguments
from spanmem.graph.sampling.links import LinkSample, LinkSpace, PreparedLinks, SampleLinksArguments
from spanmem.graph.sampling.results import Block, Sample
from spanmem.graph.sampling.sampler import NeighborSampler
from spanmem.graph.storage.adjacency import EdgeType
from spanmem.memory.owner import MemoryOwner


class GraphBase(MemoryOwner):
    """The base class of `Graph` and `HeteroGraph`."""

    ctx: Context
    """Internal: the context whose ranks hold the graph."""
    sampler: NeighborSampler
    """Internal: draws the samples."""
    _owned: list[MemoryOwner]
    _closed = False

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
        """Sample a subgraph around the seeds, with a hop for each of the ``fanouts``.

        A hop draws up to so many in-edges for each node that the hop before added. A fanout of -1
        takes all. With ``seed_times``, no edge is later than its seed, and each seed has a
        ``disjoint`` subgraph. Results are of the seeds' library, on their device and stream.

        With ``strict_time`` an edge must be earlier than its seed, and with ``time_window`` at most
        so much earlier. ``exclude_links`` is ``(src, dst)``, or a dict of those by edge type. No
        edge from ``src[i]`` to ``dst[i]`` is drawn, and others are drawn in its place.

        All ranks call this together, unless a mapped layout was asked for by name. Without
        ``check``, a bad argument may raise on its own rank alone.
        """
        given = SampleArguments(
            seeds=seeds,
            fanouts=fanouts,
            seed=seed,
            weighted=weighted,
            replace=replace,
            seed_times=seed_times,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            edge_ids=edge_ids,
            strict_time=strict_time,
            time_window=time_window,
            exclude_links=exclude_links,
            blocks=False,
        )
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
        """Sample as `sample` does, except that each hop draws anew for all nodes so far.

        This returns a block for each layer of a model, so the seeds' hop, ``fanouts[0]``, is last.
        """
        given = SampleArguments(
            seeds=seeds,
            fanouts=fanouts,
            seed=seed,
            weighted=weighted,
            replace=replace,
            seed_times=seed_times,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            edge_ids=edge_ids,
            strict_time=strict_time,
            time_window=time_window,
            exclude_links=exclude_links,
            blocks=True,
        )
        blocks: list[Block] = self.sampler.sample(given, check)
        return blocks

    def sample_links(
        self,
        src: Any,
        dst: Any,
        fanouts: Any = (15, 10, 5),
        seed: int | None = None,
        weighted: bool = False,
        replace: bool = False,
        link_times: Any = None,
        *,
        edge_type: EdgeType | None = None,
        negatives: float = 0,
        mode: str = "binary",
        node_weights: tuple[Any, Any] = (None, None),
        node_times: tuple[Any, Any] = (None, None),
        exclude: str | None = None,
        reverse_edge_type: EdgeType | None = None,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        strict_time: bool = False,
        time_window: float | None = None,
        edge_ids: bool = True,
        check: bool = True,
    ) -> LinkSample:
        """Call `sample` around both ends of some links, and of ``negatives`` random links for each.

        In ``mode`` "binary" both ends of those are drawn, and in "triplet" only the target.
        ``node_weights`` and ``node_times`` steer that, each with an array or None for the sources
        and for the targets. Results are of the kind of ``src``, whose values are read on the host.

        ``exclude="links"`` leaves the given links out of the sample, and "links_and_reverses" their
        reverses too, which in a `HeteroGraph` are of ``reverse_edge_type``.
        """
        gpu = self.ctx.runtime.gpu
        given = SampleLinksArguments(
            src=src,
            dst=dst,
            link_times=link_times,
            seed=seed,
            negatives=negatives,
            mode=mode,
            node_weights=node_weights,
            node_times=node_times,
            exclude=exclude,
            reverse_edge_type=reverse_edge_type,
            disjoint=bool(disjoint) or link_times is not None,
        )

        def prepare() -> PreparedLinks:
            self.check_open()
            return links.prepare_links(given, self._link_space(edge_type), gpu)

        self.ctx.runtime.activate()
        is_collective = check and not self.sampler.needs_no_other_rank
        prepared = check_consistent(self.ctx if is_collective else None, prepare)
        sample = self.sample(
            seeds=links.seed_argument(src, prepared.seeds.seeds, gpu),
            fanouts=fanouts,
            seed=prepared.rng_seed,
            weighted=weighted,
            replace=replace,
            seed_times=links.seed_argument(src, prepared.seeds.times, gpu),
            disjoint=given.disjoint,
            temporal_strategy=temporal_strategy,
            strict_time=strict_time,
            time_window=time_window,
            exclude_links=prepared.exclude_links,
            edge_ids=edge_ids,
            check=check,
        )
        link_index = links.array_like(src, prepared.seeds.link_index, gpu)
        return LinkSample(sample=sample, link_index=link_index, num_positive=prepared.num_positive)

    @abstractmethod
    def _link_space(self, edge_type: Any) -> LinkSpace:
        """Check the ``edge_type`` of `sample_links`, and describe the ends of such links."""

    def close(self) -> None:
        """Free this rank's part of what the graph made, but nothing that it borrowed."""
        self._closed = True
        self.sampler.close()
        while self._owned:
            self._owned.pop().close()

    def check_open(self) -> None:
        """Internal: raise if the graph is closed."""
        if self._closed:
            raise ValueError(f"this {type(self).__name__} is closed")
