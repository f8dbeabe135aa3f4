"""Sampling around links. docs/sampling.md is the manual."""

import secrets
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.config import whole_number
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.graph.sampling.inputs.exclusion import excluded_types, links_to_exclude
from spanmem.graph.sampling.negatives import (
    LinkSeeds,
    NegativePool,
    NegativeSampler,
    Types,
    seeds_for_links,
)
from spanmem.graph.sampling.results import Sample
from spanmem.graph.storage.adjacency import EdgeType
from spanmem.graph.storage.validation import ids_on_host, on_host


@dataclass(frozen=True, eq=False)
class LinkSample:
    """The ``sample`` around some links, with the places of their ends in its nodes.

    ``link_index`` has a row of sources and one of targets. The first ``num_positive`` links are
    those given. Link i is made for link ``i % num_positive``.
    """

    sample: Sample
    link_index: Any
    num_positive: int


class LinkSampling:
    def sample_links(
        self: Any,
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
        """`sample` around both ends of some links, and of ``negatives`` random links for each.

        In ``mode`` "binary" both ends of those are drawn, and in "triplet" only the target.
        ``node_weights`` and ``node_times`` steer that, each with an array or None for the sources
        and for the targets. Results are of the kind of ``src``, whose values are read on the host.

        ``exclude="links"`` leaves the given links out of the sample, and "links_and_reverses" their
        reverses too, which in a `HeteroGraph` are of ``reverse_edge_type``.
        """
        gpu, apart = self.ctx.runtime.gpu, bool(disjoint) or link_times is not None
        self.ctx.runtime.activate()

        def read() -> tuple[LinkSeeds, Any, int, int]:
            types, counts = _types_and_counts(self, edge_type)
            sources = ids_on_host(src, "src", counts[0], gpu)
            targets = ids_on_host(dst, "dst", counts[1], gpu)
            if len(sources) != len(targets):
                raise ValueError(f"src has {len(sources):,} nodes, but dst has {len(targets):,}")
            times = _one_each(link_times, "times", "link_times", len(sources), gpu)
            pools = _pools(counts, node_weights, node_times, times is not None, gpu)
            drawn = secrets.randbits(63) if seed is None else whole_number("seed", seed, -(1 << 63))
            wanted = NegativeSampler(negatives, mode, *pools)
            ends = seeds_for_links(sources, targets, times, types, wanted, drawn, apart)
            edge_types = None if edge_type is None else self.edge_types
            excluded_from = excluded_types(edge_types, edge_type, exclude, reverse_edge_type)
            return ends, links_to_exclude(excluded_from, sources, targets), drawn, len(sources)

        together = check and not self.sampler.alone
        ends, excluded, drawn, count = check_consistent(self.ctx if together else None, read)
        seeds: Any = {type: _like(src, ids, gpu) for type, ids in ends.seeds.items()}
        times: Any = ends.times and {t: _like(src, each, gpu) for t, each in ends.times.items()}
        if None in seeds:
            seeds, times = seeds[None], times and times[None]
        sample = self.sample(
            seeds,
            fanouts,
            drawn,
            weighted,
            replace,
            times,
            disjoint=apart,
            temporal_strategy=temporal_strategy,
            strict_time=strict_time,
            time_window=time_window,
            exclude_links=excluded,
            edge_ids=edge_ids,
            check=check,
        )
        return LinkSample(sample, _like(src, ends.link_index, gpu), count)


def _types_and_counts(graph: Any, edge_type: Any) -> tuple[Types, list[int]]:
    graph.check_open()
    counts = graph.num_nodes
    if isinstance(counts, tuple):
        raise ValueError(
            "a bipartite Graph has no seeds among its sources; put it in a HeteroGraph"
        )
    if not isinstance(counts, dict):
        if edge_type is not None:
            raise KeyError(f"edge_type is {edge_type!r}, but a Graph has no edge types")
        return (None, None), [counts, counts]
    if not (isinstance(edge_type, tuple) and len(edge_type) == 3):
        raise TypeError(
            f"the links need an edge_type like {graph.edge_types[0]}, not {edge_type!r}"
        )
    links = graph[edge_type]
    return (edge_type[0], edge_type[2]), [links.num_sources, links.num_targets]


def _one_each(given: Any, role: str, what: str, count: int, gpu: Gpu | None) -> Array:
    """Weights or times as int64 or float64, or None for None."""
    if given is None:
        return None
    values = on_host(given, role, what, gpu)
    if len(values) != count:
        raise ValueError(f"{what} has {len(values):,} values, but needs {count:,}, one for each")
    if role == "times" and (values.dtype.kind in "Mm" or values.dtype == np.uint64):
        raise TypeError(f"{what} must be int64 or floats in the graph's unit, not {values.dtype}")
    if (values != values).any():
        raise ValueError(f"{what} has a NaN; give a value for each")
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _pools(
    counts: list[int], weights: Any, times: Any, timed: bool, gpu: Gpu | None
) -> list[NegativePool]:
    columns = []
    for role, pair in ("weights", weights), ("times", times):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"node_{role} is a pair, for the sources and for the targets")
        names = [f"node_{role}[{side}]" for side in (0, 1)]
        columns.append([_one_each(pair[s], role, names[s], counts[s], gpu) for s in (0, 1)])
    if not timed and any(each is not None for each in times):
        raise ValueError("node_times needs link_times, a time for each link")
    return [
        NegativePool(counts[s], columns[0][s], columns[1][s], f"node_weights[{s}]") for s in (0, 1)
    ]


def _like(model: Any, values: Array, gpu: Gpu | None) -> Any:
    if arrays.is_tensor(model):
        return sys.modules["torch"].from_numpy(values).to(model.device)
    on_device = arrays.is_array(model) and arrays.on_device(model)
    return gpu.cupy.asarray(values) if gpu and on_device else values
