"""Draws negative links, and makes the seeds of links. It works on the host, for either device."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.device.arrays import Array

_MODES = ("binary", "triplet")

EndTypes = tuple[Any, Any]
"""The node types of some links' sources and targets. Both are None where nodes have no types."""


class NegativePool:
    """The ``count`` nodes from which one end of a negative link is drawn.

    ``weights`` and ``times`` are by node and on the host, and the times are int64 or float64.
    ``what`` names the weights in errors.
    """

    def __init__(
        self, count: int, weights: Array = None, times: Array = None, what: str = ""
    ) -> None:
        self._count = count
        self._nodes: Array = None  # those that can be drawn, in order of time; None for all
        self._times: Array = None
        self._cumulative_weights: Array = None
        if weights is not None:
            weights = weights.astype(np.float64)
            are_valid = ((weights >= 0) & (weights < np.inf)).all()
            if not are_valid or (count and not weights.any()):
                raise ValueError(f"{what} must be finite, not negative and not all 0")
            self._nodes = np.flatnonzero(weights)
            self._count = len(self._nodes)
        if times is not None:
            nodes = np.arange(count) if self._nodes is None else self._nodes
            self._nodes = nodes[np.argsort(times[nodes], kind="stable")]
            self._times = times[self._nodes]
        if weights is not None:
            self._cumulative_weights = np.cumsum(weights[self._nodes] / weights.max(initial=0))

    def draw(self, rng: np.random.Generator, count: int, link_times: Array) -> Array:
        """Draw a node for each of ``count`` links, no later than the link if nodes have times.

        Where all nodes are later, the earliest is taken, as in PyG.
        """
        if not count:
            return np.empty(0, np.int64)
        eligible: Any = self._count
        if self._times is not None:
            link_times = _cast_for_search(link_times, self._times)
            eligible = np.searchsorted(self._times, link_times, "right").clip(1)
        if self._cumulative_weights is None:
            indices = rng.integers(eligible, size=count)
        else:
            points = rng.random(count) * self._cumulative_weights[eligible - 1]
            indices = np.searchsorted(self._cumulative_weights, points, "right")
            indices = np.minimum(indices, eligible - 1)
        return indices if self._nodes is None else self._nodes[indices]


@dataclass(frozen=True)
class NegativeSampler:
    """How many negative links to draw, and from which nodes."""

    amount: float
    """The number of negative links for each positive one."""
    mode: str
    """With "binary" both ends are drawn, and with "triplet" only the target."""
    sources: NegativePool
    targets: NegativePool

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
class LinkSeeds:
    """The seeds around which to sample some links, positive and negative."""

    seeds: dict[Any, Array]
    """The seeds by node type."""
    times: dict[Any, Array] | None
    """The seeds' times by node type, if the links have times."""
    link_index: Array
    """A row of sources and one of targets, each as an index into the seeds of its type."""
    links: Array
    """If seeds are kept apart, the positive link of each, for one node type after the other."""


def seeds_for_links(
    src: Array,
    dst: Array,
    times: Array,
    types: EndTypes,
    negatives: NegativeSampler | None,
    seed: int,
    apart: bool,
) -> LinkSeeds:
    """Append negative links to the positive ones, and return the seeds at the ends of all.

    ``src`` and ``dst`` are int64 arrays on the host. Equal ends become one seed, unless they are
    kept ``apart``, as for disjoint subgraphs.
    """
    positive_count = len(src)
    negative_count = math.ceil(positive_count * negatives.amount) if negatives else 0
    link_count = positive_count + negative_count
    positive_of_link = np.arange(link_count) % max(positive_count, 1)
    if negatives and negative_count:
        rng = np.random.default_rng(int(seed) % (1 << 64))
        link_times = None if times is None else times[positive_of_link[positive_count:]]
        dst = np.concatenate([dst, negatives.targets.draw(rng, negative_count, link_times)])
        if not negatives.triplets:
            src = np.concatenate([src, negatives.sources.draw(rng, negative_count, link_times)])

    source_type, target_type = types
    if source_type == target_type:
        ends = {source_type: np.concatenate([src, dst])}
    else:
        ends = {source_type: src, target_type: dst}
    seeds, indices = {}, []
    for node_type, nodes in ends.items():
        if apart:
            seeds[node_type], index = nodes, np.arange(len(nodes))
        else:
            seeds[node_type], index = np.unique(nodes, return_inverse=True)
        indices.append(index)
    source_indices, target_indices = np.split(np.concatenate(indices), [len(src)])
    if len(src) < link_count:  # a triplet's negative has the source of its positive link
        source_indices = source_indices[positive_of_link]
    link_index = np.stack([source_indices, target_indices])
    if not apart:
        return LinkSeeds(seeds=seeds, times=None, link_index=link_index, links=None)

    positive_of_seed = np.concatenate([positive_of_link[: len(src)], positive_of_link])
    seed_times = None
    if times is not None:
        by_type = np.split(times[positive_of_seed], [len(ends[source_type])])
        seed_times = dict(zip(seeds, by_type, strict=False))
    return LinkSeeds(seeds=seeds, times=seed_times, link_index=link_index, links=positive_of_seed)


def _cast_for_search(link_times: Array, node_times: Array) -> Array:
    """Cast the links' times to the nodes' dtype, or each search would cast all the nodes'."""
    if node_times.dtype.kind == "i" and link_times.dtype.kind == "f":
        link_times = np.floor(link_times).clip(-(2.0**63), np.nextafter(2.0**63, 0))
    return link_times.astype(node_times.dtype, copy=False)
