"""Checks the seed nodes of a sample, and their times."""

from typing import Any, NamedTuple

import numpy as np

from spanmem.device import arrays
from spanmem.device.gpu import Gpu
from spanmem.graph.sampling.inputs.topology import GraphTopology, check_dict_by_type
from spanmem.store.backend.operands import InputArray
from spanmem.store.kernels.dtypes import FLOAT64, INT64, DType, to_torch


class TypedSeeds(NamedTuple):
    """The seeds of one node type, where the caller has them."""

    node_type: int
    first: int
    """The index of the first of these among the seeds of all types."""
    ids: InputArray
    times: InputArray | None = None
    """A time for each seed, as int64 or float64."""


def flat_ids(given: Any, gpu: Gpu | None, what: str) -> InputArray:
    """Check that an argument is an array or list of integers with one dimension."""
    ids = InputArray.of_ids(given, gpu, what)
    if len(ids.shape) != 1:
        raise ValueError(f"{what} must have one dimension, not shape {ids.shape}")
    return ids


def parse_seeds(topology: GraphTopology, gpu: Gpu | None, given: Any) -> list[TypedSeeds]:
    """Return the seeds of each type that was given, and of one type at least.

    The ids' values are not read, so this never waits for the GPU.
    """
    if topology.node_types is None:
        if isinstance(given, dict):
            raise TypeError("seeds is a dict, but the graph has no node types; give an array")
        target_type = len(topology.node_counts) - 1
        return [TypedSeeds(target_type, 0, flat_ids(given, gpu, "seeds"))]
    seeds = []
    first = 0
    for name, values in check_dict_by_type(given, topology.node_types, "seeds", "node").items():
        ids = flat_ids(values, gpu, "seeds")
        seeds.append(TypedSeeds(topology.node_types.index(name), first, ids))
        first += ids.size
    return seeds or [TypedSeeds(node_type=0, first=0, ids=flat_ids([], gpu, "seeds"))]


def add_seed_times(
    topology: GraphTopology, gpu: Gpu | None, seeds: list[TypedSeeds], given: Any
) -> tuple[list[TypedSeeds], bool]:
    """Return the seeds with their times, and whether those are float64 rather than int64."""
    if all(relation.adjacency.times is None for relation in topology.relations):
        raise ValueError("the graph has no times; build it with some, or use with_times()")
    node_types = topology.node_types
    if node_types:
        given = check_dict_by_type(given, node_types, "seed_times", "node")
    all_times = []
    for typed in seeds:
        times = _parse_times(
            given.get(node_types[typed.node_type], []) if node_types else given, gpu
        )
        if times.shape != typed.ids.shape:
            of_type = f" of type {node_types[typed.node_type]!r}" if node_types else ""
            raise ValueError(
                f"there are {typed.ids.size:,} seeds{of_type}, but seed_times has shape "
                f"{times.shape}; give a time for each"
            )
        all_times.append(times)
    are_floats = any(times.size and times.dtype.kind not in "iu" for times in all_times)
    dtype = FLOAT64 if are_floats else INT64
    timed_seeds = [
        typed._replace(times=_cast_times(times, dtype, gpu))
        for typed, times in zip(seeds, all_times, strict=True)
    ]
    return timed_seeds, are_floats


def _parse_times(given: Any, gpu: Gpu | None) -> InputArray:
    values = given if arrays.is_array(given) else np.asarray(given)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "iuf":
        raise TypeError(f"seed_times must be numbers in the graph's unit, not {values.dtype}")
    times = InputArray(values, gpu, "seed_times")
    if times.dtype.kind in "bc":
        raise TypeError(f"seed_times must be integers or floats, not {times.dtype}")
    if times.dtype == np.uint64:
        raise TypeError("seed_times is uint64, but times are signed; cast it to int64")
    return times


def _cast_times(times: InputArray, dtype: DType, gpu: Gpu | None) -> InputArray:
    if times.dtype == dtype:
        return times
    if times.library == "torch":
        return InputArray(times.value.to(to_torch(dtype)), gpu, "seed_times")
    return InputArray(times.value.astype(dtype), gpu, "seed_times")


def find_seed_error(topology: GraphTopology, seeds: list[TypedSeeds]) -> Exception | None:
    """Return the error for a seed that is no node, or for a NaN among the times, if there is one.

    This reads the values on the host, so it is slow.
    """
    for typed in seeds:
        if typed.ids.size:
            values = typed.ids.value.tolist()
            for seed in min(values), max(values):
                if not 0 <= seed < topology.node_counts[typed.node_type]:
                    return _unknown_seed(topology, typed.node_type, seed)
        if typed.times and bool((typed.times.value != typed.times.value).any()):
            return ValueError("seed_times has a NaN; give each seed a time, or infinity")
    return None


def _unknown_seed(topology: GraphTopology, node_type: int, seed: int) -> IndexError:
    count = topology.node_counts[node_type]
    nodes = f"nodes of type {topology.node_types[node_type]!r}" if topology.node_types else "nodes"
    return IndexError(f"seed {seed:,} is not one of the graph's {count:,} {nodes}")
