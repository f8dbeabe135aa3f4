"""Turns the arguments of ``sample_links`` into those of ``sample``."""

import secrets
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.config import whole_number
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.graph.sampling.inputs.exclusion import excluded_types, links_to_exclude
from spanmem.graph.sampling.negatives import (
    EndTypes,
    LinkSeeds,
    NegativePool,
    NegativeSampler,
    seeds_for_links,
)
from spanmem.graph.sampling.results import Sample
from spanmem.graph.storage.adjacency import EdgeType
from spanmem.graph.storage.validation import flat_host_array, ids_on_host


@dataclass(frozen=True, eq=False)
class LinkSample:
    """The ``sample`` around some links, with the indices of their ends in its nodes.

    ``link_index`` has a row of sources and one of targets. The first ``num_positive`` links are
    those given. Link i is made for link ``i % num_positive``.
    """

    sample: Sample
    link_index: Any
    num_positive: int


@dataclass(frozen=True)
class LinkSpace:
    """The edge type of some links, and the nodes that their two ends may be."""

    num_sources: int
    num_targets: int
    edge_type: EdgeType | None = None
    all_edge_types: list[EdgeType] | None = None
    """A `HeteroGraph`'s edge types, among which the links' reverses are sought."""

    @property
    def end_types(self) -> EndTypes:
        return (self.edge_type[0], self.edge_type[2]) if self.edge_type else (None, None)


@dataclass(frozen=True)
class SampleLinksArguments:
    """The arguments of `Graph.sample_links` that concern the links, before any check."""

    src: Any
    dst: Any
    link_times: Any
    seed: Any
    negatives: Any
    mode: Any
    node_weights: Any
    node_times: Any
    exclude: Any
    reverse_edge_type: Any
    disjoint: bool


@dataclass(frozen=True)
class PreparedLinks:
    """Checked links with their negatives. All its arrays are on the host."""

    seeds: LinkSeeds
    exclude_links: Any
    rng_seed: int
    num_positive: int


def prepare_links(given: SampleLinksArguments, space: LinkSpace, gpu: Gpu | None) -> PreparedLinks:
    """Check the links, and draw their negatives. No other rank takes part."""
    sources = ids_on_host(given.src, "src", space.num_sources, gpu)
    targets = ids_on_host(given.dst, "dst", space.num_targets, gpu)
    if len(sources) != len(targets):
        raise ValueError(f"src has {len(sources):,} nodes, but dst has {len(targets):,}")
    times = _host_values(given.link_times, "times", "link_times", len(sources), gpu)
    source_pool, target_pool = _negative_pools(given, space, gpu)
    if given.seed is None:
        rng_seed = secrets.randbits(63)
    else:
        rng_seed = whole_number("seed", given.seed, -(1 << 63))
    negatives = NegativeSampler(given.negatives, given.mode, source_pool, target_pool)
    seeds = seeds_for_links(
        sources, targets, times, space.end_types, negatives, rng_seed, apart=given.disjoint
    )
    excluded = excluded_types(
        space.all_edge_types, space.edge_type, given.exclude, given.reverse_edge_type
    )
    return PreparedLinks(
        seeds=seeds,
        exclude_links=links_to_exclude(excluded, sources, targets),
        rng_seed=rng_seed,
        num_positive=len(sources),
    )


def _host_values(given: Any, role: str, what: str, count: int, gpu: Gpu | None) -> Array:
    """Return ``count`` weights or times on the host, as int64 or float64. None stays None."""
    if given is None:
        return None
    values = flat_host_array(given, role, what, gpu)
    if len(values) != count:
        raise ValueError(f"{what} has {len(values):,} values, but needs {count:,}, one for each")
    if role == "times" and (values.dtype.kind in "Mm" or values.dtype == np.uint64):
        raise TypeError(f"{what} must be int64 or floats in the graph's unit, not {values.dtype}")
    if (values != values).any():
        raise ValueError(f"{what} has a NaN; give a value for each")
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _negative_pools(
    given: SampleLinksArguments, space: LinkSpace, gpu: Gpu | None
) -> list[NegativePool]:
    """Return the pools of the negatives' sources and of their targets."""
    counts = space.num_sources, space.num_targets

    def for_both_ends(role: str, pair: Any) -> list[Array]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"node_{role} is a pair, for the sources and for the targets")
        return [
            _host_values(pair[end], role, f"node_{role}[{end}]", counts[end], gpu) for end in (0, 1)
        ]

    weights = for_both_ends("weights", given.node_weights)
    times = for_both_ends("times", given.node_times)
    if given.link_times is None and any(values is not None for values in times):
        raise ValueError("node_times needs link_times, a time for each link")
    return [
        NegativePool(counts[end], weights[end], times[end], f"node_weights[{end}]")
        for end in (0, 1)
    ]


def array_like(model: Any, values: Array, gpu: Gpu | None) -> Any:
    """Return a NumPy array as an array of the model's library, on the model's device."""
    if arrays.is_tensor(model):
        return sys.modules["torch"].from_numpy(values).to(model.device)
    on_device = arrays.is_array(model) and arrays.on_device(model)
    return gpu.cupy.asarray(values) if gpu and on_device else values


def seed_argument(model: Any, by_type: dict[Any, Array] | None, gpu: Gpu | None) -> Any:
    """Return seeds or their times as ``sample`` takes them, in arrays like the model."""
    if by_type is None:
        return None
    converted = {node_type: array_like(model, values, gpu) for node_type, values in by_type.items()}
    return converted.get(None, converted)  # a Graph's one type is None, and it takes no dict
