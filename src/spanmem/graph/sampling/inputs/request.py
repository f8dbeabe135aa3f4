"""A call's arguments, checked."""

import math
import random
import struct
import sys
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from spanmem.config import whole_number
from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.graph.sampling.inputs import exclusion
from spanmem.graph.sampling.inputs.topology import GraphTopology
from spanmem.graph.sampling.kernels.structs import MOST_ITEMS, DrawRule
from spanmem.graph.storage.adjacency import Adjacency
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import FLOAT64, INT64, to_torch
from spanmem.store.tensor import DistTensor


class SampleArguments(NamedTuple):
    """As the caller gave them."""

    seeds: Any
    fanouts: Any
    seed: Any
    weighted: Any
    replace: Any
    seed_times: Any
    disjoint: Any
    temporal_strategy: Any
    edge_ids: Any
    strict_time: Any
    time_window: Any
    exclude_links: Any
    blocks: bool

    @property
    def arrays(self) -> tuple[object, ...]:
        """The first is the one that the results take after."""
        if self.seed_times is None and self.exclude_links is None and type(self.seeds) is not dict:
            return (self.seeds,)
        groups = [g.values() if isinstance(g, Mapping) else [g] for g in (self[0], self.seed_times)]
        groups.append(exclusion.arrays_in(self.exclude_links))
        return tuple(value for group in groups for value in group)


class SamplePlan(NamedTuple):
    """All that decides which kernels run. ``fanouts`` is by hop, and then by edge type.

    ``excluding`` has the numbers of the edge types for which links to exclude were given.
    """

    fanouts: tuple[tuple[int, ...], ...]
    blocks: bool
    weighted: bool
    replace: bool
    timed: bool
    real_limits: bool
    last: bool
    disjoint: bool
    edge_ids: bool
    strict_time: bool
    time_window: int | float
    excluding: tuple[int, ...]

    def steering(self, edges: Adjacency) -> tuple[DistTensor | None, DistTensor | None]:
        """The weights and times to draw by."""
        return edges.weights if self.weighted else None, edges.times if self.timed else None

    def rule(self, hop: int, relation: int, edges: Adjacency) -> DrawRule:
        last = self.last and edges.times is not None
        whole_window, real_window = _window_words(self.time_window)
        return DrawRule(
            fanout=self.fanouts[hop][relation],
            salt=hop << 32 | relation,
            replace=int(self.replace and not last),
            last=int(last),
            real_limits=int(self.real_limits),
            strict=int(self.strict_time),
            whole_window=whole_window,
            real_window=real_window,
        )

    def runs(self, relations: int) -> list[list[tuple[int, int]]]:
        """The hops and edge types whose edges lie together in a result."""
        hops = range(len(self.fanouts))
        if self.blocks:
            return [[(hop, relation)] for hop in hops for relation in range(relations)]
        return [[(hop, relation) for hop in hops] for relation in range(relations)]


def _window_words(window: int | float) -> tuple[int, int]:
    """Gives the bits of a `DrawRule`'s two windows. Any two int64 times differ by a uint64."""
    whole = int(min(window, (1 << 64) - 1))
    return struct.unpack("qq", struct.pack("Qd", whole, window))


class TypedSeeds(NamedTuple):
    """One type's seeds, of which the first is number ``first`` of all. Times have 64 bits."""

    kind: int
    first: int
    ids: InputArray
    times: InputArray | None


class SampleRequest(NamedTuple):
    """``excluded`` has an `exclusion.link_table` for each of the plan's ``excluding``."""

    plan: SamplePlan
    seeds: list[TypedSeeds]
    seed: int
    excluded: dict[int, Array]

    @property
    def like(self) -> InputArray:
        return self.seeds[0].ids


def read(topology: GraphTopology, gpu: Gpu | None, given: SampleArguments) -> SampleRequest:
    seeds, timed = _seeds(topology, gpu, given.seeds), given.seed_times is not None
    real = False
    if timed:
        seeds, real = _with_times(topology, gpu, seeds, given.seed_times)
    if given.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy must be 'uniform' or 'last', not {given.temporal_strategy!r}"
        )
    weighted, last = bool(given.weighted), given.temporal_strategy == "last"
    if last and (weighted or not timed):
        raise ValueError("temporal_strategy='last' needs seed_times, and cannot be weighted")
    if weighted and all(each.adjacency.weights is None for each in topology.relations):
        raise ValueError("the graph has no weights; build it with some, or use with_weights()")
    disjoint = timed or bool(given.disjoint)
    count = seeds[-1].first + seeds[-1].ids.shape[0]
    if count > MOST_ITEMS or (disjoint and count * max(topology.counts) >> 63):
        raise ValueError(f"{count:,} seeds are too many for one sample; use smaller batches")
    fanouts, flags = _fanouts(topology, given.fanouts), (timed, real, last, disjoint)
    if not timed and (given.strict_time or given.time_window is not None):
        raise ValueError("strict_time and time_window need a time for each seed or link")
    excluded = _excluded(topology, gpu, given.exclude_links)
    plan = SamplePlan(
        fanouts,
        given.blocks,
        weighted,
        bool(given.replace),
        *flags,
        edge_ids=bool(given.edge_ids),
        strict_time=bool(given.strict_time),
        time_window=_time_window(given.time_window),
        excluding=tuple(excluded),
    )
    if given.seed is None:
        return SampleRequest(plan, seeds, random.getrandbits(63), excluded)
    seed = whole_number("seed", given.seed, -(1 << 63), (1 << 64) - 1)
    return SampleRequest(plan, seeds, seed - (1 << 64) if seed >= 1 << 63 else seed, excluded)


def _time_window(given: Any) -> int | float:
    """Gives infinity for no window, and an int for a whole number, so that none is rounded."""
    if given is None:
        return math.inf
    if not isinstance(given, Real) or isinstance(given, bool | np.timedelta64):
        raise TypeError(f"time_window must be a number in the graph's unit, not {given!r:.80}")
    window = int(given) if isinstance(given, Integral) else float(given)
    if not window >= 0:
        raise ValueError(f"time_window must be a number from 0 up, not {given}")
    if window > sys.float_info.max:
        return math.inf
    return window if window % 1 else int(window)


def _excluded(topology: GraphTopology, gpu: Gpu | None, given: Any) -> dict[int, Array]:
    if given is None:
        return {}
    relations = topology.relations
    if topology.names is None:
        return {0: exclusion.link_table(given, relations[0].adjacency, "exclude_links", gpu)}
    given = _by_type(given, [relation.name for relation in relations], "exclude_links", "edge")
    tables = {}
    for number, relation in enumerate(relations):
        if relation.name in given:
            what = f"exclude_links[{relation.name}]"
            tables[number] = exclusion.link_table(
                given[relation.name], relation.adjacency, what, gpu
            )
    return tables


def flat_ids(given: Any, gpu: Gpu | None, what: str) -> InputArray:
    ids = InputArray.of_ids(given, gpu, what)
    if len(ids.shape) != 1:
        raise ValueError(f"{what} must have one dimension, not shape {ids.shape}")
    return ids


def _seeds(topology: GraphTopology, gpu: Gpu | None, given: Any) -> list[TypedSeeds]:
    if topology.names is None:
        if isinstance(given, dict):
            raise TypeError("seeds is a dict, but the graph has no node types; give an array")
        return [TypedSeeds(len(topology.counts) - 1, 0, flat_ids(given, gpu, "seeds"), None)]
    seeds, first = [], 0
    for name, ids in _by_type(given, topology.names, "seeds", "node").items():
        seeds.append(
            TypedSeeds(topology.names.index(name), first, flat_ids(ids, gpu, "seeds"), None)
        )
        first += seeds[-1].ids.size
    return seeds or [TypedSeeds(0, 0, flat_ids([], gpu, "seeds"), None)]


def _by_type(given: Any, known: list[Any], what: str, kind: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by {kind} type, not a {type(given).__name__}")
    for name in given:
        if name not in known:
            raise KeyError(
                f"{what} has {kind} type {name!r}, but the graph has {', '.join(map(repr, known))}"
            )
    return given


def _with_times(
    topology: GraphTopology, gpu: Gpu | None, seeds: list[TypedSeeds], given: Any
) -> tuple[list[TypedSeeds], bool]:
    """Also gives whether the times are floats."""
    if all(each.adjacency.times is None for each in topology.relations):
        raise ValueError("the graph has no times; build it with some, or use with_times()")
    if names := topology.names:
        given = _by_type(given, names, "seed_times", "node")
    found = []
    for kind, _, ids, _ in seeds:
        values = given.get(names[kind], []) if names else given
        values = values if arrays.is_array(values) else np.asarray(values)
        if isinstance(values, np.ndarray) and values.dtype.kind not in "iuf":
            raise TypeError(f"seed_times must be numbers in the graph's unit, not {values.dtype}")
        found.append(times := InputArray(values, gpu, "seed_times"))
        if times.dtype.kind in "bc":
            raise TypeError(f"seed_times must be integers or floats, not {times.dtype}")
        if times.dtype == np.uint64:
            raise TypeError("seed_times is uint64, but times are signed; cast it to int64")
        if times.shape != ids.shape:
            whose = f" of type {names[kind]!r}" if names else ""
            raise ValueError(
                f"there are {ids.size:,} seeds{whose}, but seed_times has shape {times.shape}; "
                "give a time for each"
            )
    real = any(times.size and times.dtype.kind not in "iu" for times in found)
    wide = [_widened(times, gpu, real) for times in found]
    return [each._replace(times=times) for each, times in zip(seeds, wide, strict=True)], real


def _widened(times: InputArray, gpu: Gpu | None, real: bool) -> InputArray:
    if times.dtype == (dtype := FLOAT64 if real else INT64):
        return times
    torchs, value = times.library == "torch", times.value
    return InputArray(
        value.to(to_torch(dtype)) if torchs else value.astype(dtype), gpu, "seed_times"
    )


def _fanouts(topology: GraphTopology, given: Any) -> tuple[tuple[int, ...], ...]:
    relations = topology.relations
    if not (topology.names and isinstance(given, Mapping)):
        numbers = _numbers(given)
        if len(numbers) > 1 and not topology.names and len(topology.counts) > 1:
            raise ValueError(
                f"a bipartite graph has one hop, not {len(numbers)}; put it in a HeteroGraph "
                "beside its reverse"
            )
        return tuple([(number,) * len(relations) for number in numbers])
    names = [relation.name for relation in relations]
    for name in set(names) - set(_by_type(given, names, "fanouts", "edge")):
        raise ValueError(f"fanouts lacks edge type {name}; give it zeros to leave it out")
    lists = [_numbers(given[name]) for name in names]
    if len(lengths := {len(numbers) for numbers in lists}) > 1:
        raise ValueError(f"each edge type needs as many fanouts, not {sorted(lengths)}")
    return tuple(zip(*lists, strict=True))


def _numbers(given: Any) -> list[int]:
    if not isinstance(given, list | tuple):
        if not (arrays.is_array(given) and given.ndim == 1):
            raise TypeError(f"fanouts must be a list with a number for each hop, not {given!r:.80}")
        given = given.tolist()
    return [whole_number("a fanout", number, -1, MOST_ITEMS) for number in given]
