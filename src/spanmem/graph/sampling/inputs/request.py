"""Checks the arguments of a call to ``sample`` or ``sample_blocks``."""

import math
import random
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
from spanmem.graph.sampling.inputs.plan import SamplePlan
from spanmem.graph.sampling.inputs.seeds import TypedSeeds, add_seed_times, parse_seeds
from spanmem.graph.sampling.inputs.topology import GraphTopology, check_dict_by_type
from spanmem.graph.sampling.kernels.structs import MAX_ITEMS
from spanmem.store.backend.operands import InputArray


class SampleArguments(NamedTuple):
    """The arguments of `Graph.sample` as the caller gave them, before any check."""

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
    """Whether the call was to ``sample_blocks``."""

    @property
    def arrays(self) -> tuple[object, ...]:
        """The arguments that may be arrays, whose streams must be waited for. Seeds come first."""
        if self.seed_times is None and self.exclude_links is None and type(self.seeds) is not dict:
            return (self.seeds,)
        found: list[object] = []
        for argument in self.seeds, self.seed_times:
            found += argument.values() if isinstance(argument, Mapping) else [argument]
        return (*found, *exclusion.arrays_in(self.exclude_links))


class SampleRequest(NamedTuple):
    """The checked arguments of a sample."""

    plan: SamplePlan
    seeds: list[TypedSeeds]
    rng_seed: int
    """The random seed, as an int64."""
    excluded: dict[int, Array]
    """An `exclusion.link_table` for each edge type in the plan's ``excluding``."""

    @property
    def like(self) -> InputArray:
        """The array whose library, device and stream the results take."""
        return self.seeds[0].ids


def parse_request(
    topology: GraphTopology, gpu: Gpu | None, given: SampleArguments
) -> SampleRequest:
    """Check a call's arguments against the graph. Kernels check the seeds' values later."""
    seeds = parse_seeds(topology, gpu, given.seeds)
    timed = given.seed_times is not None
    float_seed_times = False
    if timed:
        seeds, float_seed_times = add_seed_times(topology, gpu, seeds, given.seed_times)

    if given.temporal_strategy not in ("uniform", "last"):
        raise ValueError(
            f"temporal_strategy must be 'uniform' or 'last', not {given.temporal_strategy!r}"
        )
    weighted = bool(given.weighted)
    last = given.temporal_strategy == "last"
    if last and (weighted or not timed):
        raise ValueError("temporal_strategy='last' needs seed_times, and cannot be weighted")
    if weighted and all(relation.adjacency.weights is None for relation in topology.relations):
        raise ValueError("the graph has no weights; build it with some, or use with_weights()")

    disjoint = timed or bool(given.disjoint)
    seed_count = seeds[-1].first + seeds[-1].ids.shape[0]
    # The key of a node in a disjoint subgraph, batch * id_bound + node, must fit an int64.
    if seed_count > MAX_ITEMS or (disjoint and seed_count * max(topology.node_counts) >> 63):
        raise ValueError(f"{seed_count:,} seeds are too many for one sample; use smaller batches")

    fanouts = _parse_fanouts(topology, given.fanouts)
    if not timed and (given.strict_time or given.time_window is not None):
        raise ValueError("strict_time and time_window need a time for each seed or link")
    excluded = _parse_excluded_links(topology, gpu, given.exclude_links)
    plan = SamplePlan(
        fanouts=fanouts,
        blocks=given.blocks,
        weighted=weighted,
        replace=bool(given.replace),
        timed=timed,
        float_seed_times=float_seed_times,
        last=last,
        disjoint=disjoint,
        edge_ids=bool(given.edge_ids),
        strict_time=bool(given.strict_time),
        time_window=_parse_time_window(given.time_window),
        excluding=tuple(excluded),
    )
    return SampleRequest(plan, seeds, _parse_rng_seed(given.seed), excluded)


def _parse_rng_seed(given: Any) -> int:
    """Return a random seed as an int64. One that needs a uint64 keeps its bits."""
    if given is None:
        return random.getrandbits(63)
    seed = whole_number("seed", given, -(1 << 63), (1 << 64) - 1)
    return seed - (1 << 64) if seed >= 1 << 63 else seed


def _parse_time_window(given: Any) -> int | float:
    """Return infinity for no window, and an int for a whole number, so that none is rounded."""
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


def _parse_excluded_links(topology: GraphTopology, gpu: Gpu | None, given: Any) -> dict[int, Array]:
    """Return a link table by the number of each edge type for which links were given."""
    if given is None:
        return {}
    if topology.node_types is None:
        adjacency = topology.relations[0].adjacency
        return {0: exclusion.link_table(given, adjacency, "exclude_links", gpu)}
    given = check_dict_by_type(given, topology.edge_types, "exclude_links", "edge")
    tables = {}
    for edge_type, relation in enumerate(topology.relations):
        if relation.name in given:
            links = given[relation.name]
            what = f"exclude_links[{relation.name}]"
            tables[edge_type] = exclusion.link_table(links, relation.adjacency, what, gpu)
    return tables


def _parse_fanouts(topology: GraphTopology, given: Any) -> tuple[tuple[int, ...], ...]:
    """Return the fanouts by hop and then by edge type, from one list or a list for each type."""
    if topology.node_types and isinstance(given, Mapping):
        return _parse_fanouts_by_type(topology, given)
    fanouts = _parse_fanout_list(given)
    if len(fanouts) > 1 and not topology.node_types and len(topology.node_counts) > 1:
        raise ValueError(
            f"a bipartite graph has one hop, not {len(fanouts)}; put it in a HeteroGraph "
            "beside its reverse"
        )
    edge_type_count = len(topology.relations)
    return tuple([(fanout,) * edge_type_count for fanout in fanouts])


def _parse_fanouts_by_type(
    topology: GraphTopology, given: Mapping[Any, Any]
) -> tuple[tuple[int, ...], ...]:
    edge_types = topology.edge_types
    check_dict_by_type(given, edge_types, "fanouts", "edge")
    for name in edge_types:
        if name not in given:
            raise ValueError(f"fanouts lacks edge type {name}; give it zeros to leave it out")
    lists = [_parse_fanout_list(given[name]) for name in edge_types]
    lengths = {len(fanouts) for fanouts in lists}
    if len(lengths) > 1:
        raise ValueError(f"each edge type needs as many fanouts, not {sorted(lengths)}")
    return tuple(zip(*lists, strict=True))


def _parse_fanout_list(given: Any) -> list[int]:
    if not isinstance(given, list | tuple):
        if not (arrays.is_array(given) and given.ndim == 1):
            raise TypeError(f"fanouts must be a list with a number for each hop, not {given!r:.80}")
        given = given.tolist()
    return [whole_number("a fanout", fanout, -1, MAX_ITEMS) for fanout in given]
