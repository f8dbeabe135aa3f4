"""The loader of batches around nodes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch_geometric.sampler import NodeSamplerInput

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._conversion.tensors import as_ids, as_tensor, host_copy, one_per_item
from spanmem.pyg._data.graph_data import GraphData, Storages
from spanmem.pyg._loaders.arguments import named_arguments
from spanmem.pyg._loaders.base import BaseLoader
from spanmem.pyg._loaders.basic_gnn import batches_for_inference
from spanmem.pyg._loaders.batches import SampleStep
from spanmem.pyg._loaders.inputs import check_given, check_inputs_agree, read_input_times
from spanmem.pyg._loaders.schedules import ReplicatedSchedule
from spanmem.pyg._sampling.options import pyg_sampler_settings
from spanmem.pyg._sampling.sampler import SubgraphSampler
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.pyg._torch_internals import device_of_calling_inference
from spanmem.torch._interop.device import device_of


class NeighborLoader(BaseLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """PyG's ``NeighborLoader``, for all ranks together. Its batches are on the rank's device.

    ``input_nodes`` is all the seeds, the same on every rank, and ``batch_size`` is a rank's. Each
    seed goes to one rank in an epoch, and all ranks take ``len(loader)`` steps. Order and samples
    follow from rank 0's ``seed``, or else its ``generator`` or torch's own. With ``prefetch``, the
    next batch is made while this one is in use. With ``replicated=False``, each rank gives its own
    seeds, and gets those. A share with fewer seeds than steps needs ``allow_empty_batches``.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        input_id: Any = None,
        replicated: bool = True,
        allow_empty_batches: bool = False,
        strict_time: bool = False,
        time_window: float | None = None,
        temporal_comparison: str | None = None,
        custom_cls: Any = None,
        batch_size: int = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        seed: int | None = None,
        prefetch: bool = True,
        ctx: Context | None = None,
        **kwargs: Any,
    ) -> None:
        named = named_arguments(locals())
        arguments = _NodeArguments(
            nodes=input_nodes, times=input_time, input_ids=input_id, replicated=replicated
        )
        super().__init__(named, kwargs, functools.partial(_NodeInputs, arguments))
        self.node_sampler = pyg_sampler_settings(self._sampler_options)

    def __iter__(self) -> Iterator[Any]:
        """Begin an epoch, on all ranks together. It first takes up any change to the data.

        For PyG's ``BasicGNN.inference``, the epoch has all the seeds in order, on every rank.
        """
        device = device_of_calling_inference()
        if device is None:
            return super().__iter__()
        setup, seed = self._begin("inference", self._epochs.seed_for_call)
        all_in_order = ReplicatedSchedule(
            count=len(setup.inputs),
            batch_size=self._batching.batch_size,
            shuffle=False,
            drop_last=False,
            rank=0,
            ranks=1,
        )
        return batches_for_inference(self._epoch(setup, all_in_order, seed), device)


@dataclass(frozen=True)
class _NodeArguments:
    """The arguments of a `NeighborLoader` that give its inputs, not yet checked."""

    nodes: Any
    times: Any
    input_ids: Any
    replicated: bool


class _NodeInputs:
    """The `LoaderInputs` of a `NeighborLoader`. They are kept on the rank's device."""

    def __init__(
        self, arguments: _NodeArguments, ctx: Context, data: GraphData, sampler: SubgraphSampler
    ) -> None:
        node_type, seeds, input_ids, times = check_consistent(
            ctx, lambda: _read_inputs(arguments, data, sampler)
        )
        check_inputs_agree(
            ctx, "input_nodes", node_type, seeds, input_ids, times, replicated=arguments.replicated
        )
        if times is None and sampler.is_temporal:
            times = sampler.times_of(node_type, seeds)
        self._sampler = sampler
        self._device = device_of(ctx)
        self._node_type = node_type
        self._seeds = seeds.to(self._device)
        self._input_ids = input_ids.to(self._device)
        self._times = None if times is None else times.to(self._device)

    def __len__(self) -> int:
        return len(self._seeds)

    def to_pyg(self) -> NodeSamplerInput:
        return NodeSamplerInput(
            input_id=host_copy(self._input_ids),
            node=host_copy(self._seeds),
            time=host_copy(self._times),
            input_type=self._node_type,
        )

    def start_epoch(self, order: Array) -> SampleStep:
        indices = torch.from_numpy(order).to(self._device)
        seeds = self._seeds[indices]
        input_ids = self._input_ids[indices]
        times = None if self._times is None else self._times[indices]
        node_type = self._node_type

        def sample_step(step: slice, random_seed: int) -> TypedSubgraph:
            step_times = None if times is None else times[step]
            times_by_type = None if step_times is None else {node_type: step_times}
            subgraph = self._sampler.sample({node_type: seeds[step]}, times_by_type, random_seed)
            subgraph.metadata = input_ids[step], step_times
            return subgraph

        return sample_step

    def add_metadata(self, nodes: Storages, edges: Storages, metadata: Any) -> None:
        input_ids, times = metadata[:2]
        storage = nodes[self._node_type]
        storage["input_id"] = input_ids
        storage["seed_time"] = times
        storage["batch_size"] = len(input_ids)


def _read_inputs(
    arguments: _NodeArguments, data: GraphData, sampler: SubgraphSampler
) -> tuple[GraphType, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return the seeds' type, and host copies of the seeds, their input ids and any given times."""
    node_type, given = _split_node_type(data, arguments.nodes)
    check_given(given, "input_nodes", replicated=arguments.replicated)
    count = data.num_nodes[node_type]
    nodes = torch.arange(count) if given is None else as_tensor(given, "input_nodes").cpu()
    if nodes.dtype is torch.bool:
        seeds = one_per_item(nodes, "the mask input_nodes", count, "nodes").nonzero().view(-1)
        input_ids = seeds
    else:
        seeds = as_ids(nodes, "input_nodes", count).clone()
        input_ids = torch.arange(len(seeds))
    if arguments.input_ids is not None:
        input_ids = one_per_item(arguments.input_ids, "input_id", len(seeds), "input nodes")
    if arguments.times is None and sampler.is_temporal and node_type not in sampler.node_times:
        raise ValueError("the input nodes have no times of their own; give input_time")
    times = read_input_times(arguments.times, "input_time", len(seeds), sampler.is_temporal)
    return node_type, seeds, input_ids, times


def _split_node_type(data: GraphData, given: Any) -> tuple[GraphType, Any]:
    """Split ``input_nodes`` into a node type, and the nodes or None for all of that type."""
    node_type = None
    if isinstance(given, str):
        node_type, given = given, None
    elif isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str | None):
        node_type, given = given
    if node_type in data.num_nodes:
        return node_type, given
    if not data.is_hetero:
        raise KeyError(f"input_nodes names type {node_type!r}, but the graph has no node types")
    known = ", ".join(data.num_nodes)
    if node_type is None:
        raise ValueError(f"input_nodes must be a type, or (type, nodes); the types are {known}")
    raise KeyError(f"input_nodes names type {node_type!r}, but the types are {known}")
