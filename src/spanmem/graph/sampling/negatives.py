"""Negative links, and the seeds that links make. They are drawn on the host, for either device."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from spanmem.device.arrays import Array

_MODES = ("binary", "triplet")

Types = tuple[Any, Any]
"""Of the sources and the targets. Both are None where nodes have no types."""


class NegativePool:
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
class NegativeSampler:
    """``amount`` is for each positive link."""

    amount: float
    mode: str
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
    """Seeds and their times by node type, and the places of each link's ends among them.

    If they are kept apart, ``links`` has the positive link of each seed, through the types.
    """

    seeds: dict[Any, Array]
    times: dict[Any, Array] | None
    link_index: Array
    links: Array


def seeds_for_links(
    src: Array,
    dst: Array,
    times: Array,
    types: Types,
    negatives: NegativeSampler | None,
    seed: int,
    apart: bool,
) -> LinkSeeds:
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
        return LinkSeeds(seeds, None, link_index, None)
    links = np.concatenate([links[: len(src)], links])
    if times is None:
        return LinkSeeds(seeds, None, link_index, links)
    by_type = zip(seeds, np.split(times[links], [len(sides[0])]), strict=False)
    return LinkSeeds(seeds, dict(by_type), link_index, links)


def _comparable(limits: Array, times: Array) -> Array:
    """Of the type of ``times``, or NumPy would convert all of those for each search."""
    if times.dtype.kind == "i" and limits.dtype.kind == "f":
        limits = np.floor(limits).clip(-(2.0**63), np.nextafter(2.0**63, 0))
    return limits.astype(times.dtype, copy=False)
