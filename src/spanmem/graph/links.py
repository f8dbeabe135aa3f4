"""Sampling around links, with negative ones. These are drawn on the host, for either device."""

import math
import numbers
import secrets
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.config import whole_number
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.files.agreement import alike
from spanmem.graph.adjacency import EdgeType
from spanmem.graph.sampling.results import Sample
from spanmem.graph.values import flat_array

_MODES = ("binary", "triplet")
_Types = tuple[Any, Any]
"""Of the sources and the targets. Both are None where nodes have no types."""


@dataclass(frozen=True, eq=False)
class LinkSample:
    """``link_index`` has the places of each link's source and target in ``sample.nodes``.

    The first ``num_positive`` links are those given. Link i is made for link ``i % num_positive``.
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
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        edge_ids: bool = True,
        check: bool = True,
    ) -> LinkSample:
        """`sample` around both ends of some links, and of ``negatives`` random links for each.

        In ``mode`` "binary" both ends of those are drawn, and in "triplet" only the target.
        ``node_weights`` and ``node_times`` steer that, each with an array or None for the sources
        and for the targets. Results are of the kind of ``src``, whose values are read on the host.
        """
        gpu, apart = self._ctx._manager.gpu, bool(disjoint) or link_times is not None
        self._ctx._manager.activate()

        def read() -> tuple[Ends, int, int]:
            types, counts = _types_and_counts(self, edge_type)
            sources, targets = _ids(src, "src", counts[0], gpu), _ids(dst, "dst", counts[1], gpu)
            if len(sources) != len(targets):
                raise ValueError(f"src has {len(sources):,} nodes, but dst has {len(targets):,}")
            times = _one_each(link_times, "times", "link_times", len(sources), gpu)
            pools = _pools(counts, node_weights, node_times, times is not None, gpu)
            drawn = secrets.randbits(63) if seed is None else whole_number("seed", seed, -(1 << 63))
            wanted = Negatives(negatives, mode, *pools)
            return (
                ends_of_links(sources, targets, times, types, wanted, drawn, apart),
                drawn,
                len(sources),
            )

        ends, drawn, count = alike(self._ctx if check and not self._sampler.alone else None, read)
        seeds: Any = {type: _like(src, ids, gpu) for type, ids in ends.seeds.items()}
        times: Any = ends.times and {t: _like(src, each, gpu) for t, each in ends.times.items()}
        if None in seeds:
            seeds, times = seeds[None], times and times[None]
        options = {"temporal_strategy": temporal_strategy, "edge_ids": edge_ids, "check": check}
        sample = self.sample(
            seeds, fanouts, drawn, weighted, replace, times, disjoint=apart, **options
        )
        return LinkSample(sample, _like(src, ends.link_index, gpu), count)


class Pool:
    """The ``count`` nodes from which one end of a negative link is drawn.

    ``weights`` and ``times``, which is int64 or float64, are by node and on the host.
    """

    def __init__(
        self, count: int, weights: Array = None, times: Array = None, what: str = ""
    ) -> None:
        self._count = count
        self._nodes = self._sums = self._times = None
        if weights is not None:
            weights = weights.astype(np.float64)
            if not ((weights >= 0) & (weights < np.inf)).all() or (count and not weights.any()):
                raise ValueError(f"{what} must be finite, not negative and not all 0")
            self._nodes = np.flatnonzero(weights)
            self._count = len(self._nodes)
        if times is not None:
            nodes = np.arange(count) if self._nodes is None else self._nodes
            self._nodes = nodes[np.argsort(times[nodes], kind="stable")]
            self._times = times[self._nodes]
        if weights is not None:
            self._sums = np.cumsum(weights[self._nodes] / weights.max(initial=0))

    def draw(self, rng: np.random.Generator, count: int, limits: Array) -> Array:
        """Each no later than its limit. Where all nodes are later, as in PyG, it is the first."""
        if not count:
            return np.empty(0, np.int64)
        open_to: Any = self._count
        if self._times is not None:
            limits = _comparable(limits, self._times)
            open_to = np.searchsorted(self._times, limits, "right").clip(1)
        if self._sums is None:
            places = rng.integers(open_to, size=count)
        else:
            points = rng.random(count) * self._sums[open_to - 1]
            places = np.minimum(np.searchsorted(self._sums, points, "right"), open_to - 1)
        return places if self._nodes is None else self._nodes[places]


@dataclass(frozen=True)
class Negatives:
    """``amount`` is for each positive link."""

    amount: float
    mode: str
    sources: Pool
    targets: Pool

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {self.mode!r}")
        if not isinstance(self.amount, numbers.Real):
            raise TypeError(f"negatives is a number for each link, not {self.amount!r:.80}")
        if not 0 <= float(self.amount) < math.inf or (self.triplets and self.amount % 1):
            wanted = "a whole number" if self.triplets else "a number"
            raise ValueError(f"negatives must be {wanted} from 0 up, not {self.amount}")

    @property
    def triplets(self) -> bool:
        return self.mode == "triplet"


@dataclass(frozen=True)
class Ends:
    """Seeds and their times by node type, and the places of each link's ends among them.

    If they are kept apart, ``links`` has the positive link of each seed, through the types.
    """

    seeds: dict[Any, Array]
    times: dict[Any, Array] | None
    link_index: Array
    links: Array


def ends_of_links(
    src: Array,
    dst: Array,
    times: Array,
    types: _Types,
    negatives: Negatives | None,
    seed: int,
    apart: bool,
) -> Ends:
    """From int64 arrays on the host. Equal ends are one seed, unless they are kept ``apart``."""
    count = len(src)
    total = count + (math.ceil(count * negatives.amount) if negatives else 0)
    links = np.arange(total) % max(count, 1)
    if negatives and total > count:
        rng = np.random.default_rng(int(seed) % (1 << 64))
        limits = None if times is None else times[links[count:]]
        dst = np.concatenate([dst, negatives.targets.draw(rng, total - count, limits)])
        if not negatives.triplets:
            src = np.concatenate([src, negatives.sources.draw(rng, total - count, limits)])
    sides = [src, dst] if types[0] != types[1] else [np.concatenate([src, dst])]
    found = [(s, np.arange(len(s))) if apart else np.unique(s, return_inverse=True) for s in sides]
    seeds = {type: ids for type, (ids, _) in zip(types, found, strict=False)}
    sources, targets = np.split(np.concatenate([places for _, places in found]), [len(src)])
    link_index = np.stack([sources if len(src) == total else sources[links], targets])
    if not apart:
        return Ends(seeds, None, link_index, None)
    links = np.concatenate([links[: len(src)], links])
    if times is None:
        return Ends(seeds, None, link_index, links)
    by_type = zip(seeds, np.split(times[links], [len(sides[0])]), strict=False)
    return Ends(seeds, dict(by_type), link_index, links)


def _comparable(limits: Array, times: Array) -> Array:
    """Of the type of ``times``, or NumPy would convert all of those for each search."""
    if times.dtype.kind == "i" and limits.dtype.kind == "f":
        limits = np.floor(limits).clip(-(2.0**63), np.nextafter(2.0**63, 0))
    return limits.astype(times.dtype, copy=False)


def _types_and_counts(graph: Any, edge_type: Any) -> tuple[_Types, list[int]]:
    graph._check_open()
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


def _on_host(given: Any, role: str, what: str, gpu: Gpu | None) -> Array:
    values = flat_array(given, role, what, gpu)
    return values.get() if arrays.on_device(values) else values


def _ids(given: Any, what: str, count: int, gpu: Gpu | None) -> Array:
    ids = _on_host(given, "ids", what, gpu)
    for id in (int(ids.min()), int(ids.max())) if len(ids) else ():
        if not 0 <= id < count:
            raise IndexError(f"{what} has node {id:,}, but there are {count:,}, numbered from 0")
    return ids.astype(np.int64, copy=False)


def _one_each(given: Any, role: str, what: str, count: int, gpu: Gpu | None) -> Array:
    """Weights or times as int64 or float64, or None for None."""
    if given is None:
        return None
    values = _on_host(given, role, what, gpu)
    if len(values) != count:
        raise ValueError(f"{what} has {len(values):,} values, but needs {count:,}, one for each")
    if role == "times" and (values.dtype.kind in "Mm" or values.dtype == np.uint64):
        raise TypeError(f"{what} must be int64 or floats in the graph's unit, not {values.dtype}")
    if (values != values).any():
        raise ValueError(f"{what} has a NaN; give a value for each")
    return values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False)


def _pools(counts: list[int], weights: Any, times: Any, timed: bool, gpu: Gpu | None) -> list[Pool]:
    columns = []
    for role, pair in ("weights", weights), ("times", times):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"node_{role} is a pair, for the sources and for the targets")
        names = [f"node_{role}[{side}]" for side in (0, 1)]
        columns.append([_one_each(pair[s], role, names[s], counts[s], gpu) for s in (0, 1)])
    if not timed and any(each is not None for each in times):
        raise ValueError("node_times needs link_times, a time for each link")
    return [Pool(counts[s], columns[0][s], columns[1][s], f"node_weights[{s}]") for s in (0, 1)]


def _like(model: Any, values: Array, gpu: Gpu | None) -> Any:
    if arrays.is_tensor(model):
        return sys.modules["torch"].from_numpy(values).to(model.device)
    return (
        gpu.cupy.asarray(values) if gpu and hasattr(model, "__cuda_array_interface__") else values
    )
