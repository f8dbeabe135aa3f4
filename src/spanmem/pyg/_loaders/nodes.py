"""The loader of batches around nodes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch_geometric.sampler import NodeSamplerInput

from spanmem.collectives.consistency import check_consistent
from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.pyg._conversion.tensors import as_ids, as_tensor, host_copy, one_each
from spanmem.pyg._data.graph_data import GraphData, GraphType
from spanmem.pyg._loaders.arguments import by_name
from spanmem.pyg._loaders.base import BaseLoader
from spanmem.pyg._loaders.basic_gnn import device_of_inference, for_inference
from spanmem.pyg._loaders.batches import SampleStep
from spanmem.pyg._loaders.inputs import agreed, check_given, times_of
from spanmem.pyg._loaders.schedules import ReplicatedSchedule
from spanmem.pyg._sampling.options import sampler_settings
from spanmem.pyg._sampling.sampler import SubgraphSampler
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.torch._interop.device import device_of


class NeighborLoader(BaseLoader, pyg.NeighborLoader):  # type: ignore[misc]
    """PyG's, for all ranks together. Its batches are on the rank's device.

    ``input_nodes`` is all the seeds, the same on every rank, and ``batch_size`` is a rank's. Each
    seed goes to one rank in an epoch, and all ranks take ``len(loader)`` steps. Order and draws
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
        named = by_name(locals())
        read_inputs = functools.partial(_NodeInputs, input_nodes, input_time, input_id, replicated)
        super().__init__(named, kwargs, read_inputs)
        self.node_sampler = sampler_settings(self._wishes)

    def __iter__(self) -> Iterator[Any]:
        """Begins an epoch, on all ranks together. It first takes up any change to the data.

        For PyG's ``BasicGNN.inference``, the epoch has all the seeds in order, on every rank.
        """
        device = device_of_inference()
        if device is None:
            return super().__iter__()
        setup, seed = self._begin("inference", self._epochs.seed_for_call)
        size = self._batching.batch_size
        whole = ReplicatedSchedule(
            len(setup.inputs), size, shuffle=False, drop_last=False, rank=0, ranks=1
        )
        return for_inference(self._epoch(setup, whole, seed), device)


class _NodeInputs:
    def __init__(
        self,
        given: Any,
        times: Any,
        ids: Any,
        replicated: bool,
        ctx: Context,
        contents: GraphData,
        drawer: SubgraphSampler,
    ) -> None:
        def read() -> tuple[GraphType, torch.Tensor, torch.Tensor, torch.Tensor | None]:
            kind, seeds, places = _seeds(contents, given, replicated)
            if ids is not None:
                places = one_each(ids, "input_id", len(seeds), "input nodes")
            if times is None and drawer.temporal and kind not in drawer.node_times:
                raise ValueError("the input nodes have no times of their own; give input_time")
            return kind, seeds, places, times_of(times, "input_time", len(seeds), drawer.temporal)

        self._kind, seeds, places, moments = check_consistent(ctx, read)
        agreed(ctx, "input_nodes", self._kind, seeds, places, moments, replicated=replicated)
        if moments is None and drawer.temporal:
            moments = drawer.times_of(self._kind, seeds)
        self._drawer, self._device = drawer, device_of(ctx)
        self._columns = [c if c is None else c.to(self._device) for c in (seeds, places, moments)]
        self._count = len(seeds)

    def __len__(self) -> int:
        return self._count

    def to_pyg(self) -> NodeSamplerInput:
        seeds, input_ids, times = map(host_copy, self._columns)
        return NodeSamplerInput(input_ids, seeds, times, self._kind)

    def epoch(self, order: Array) -> SampleStep:
        picks, kind = torch.from_numpy(order).to(self._device), self._kind
        columns: list[Any] = [c if c is None else c[picks] for c in self._columns]
        seeds, places, moments = columns

        def draw(part: slice, seed: int) -> TypedSubgraph:
            times = None if moments is None else {kind: moments[part]}
            subgraph = self._drawer.draw({kind: seeds[part]}, times, seed)
            subgraph.metadata = places[part], times and times[kind]
            return subgraph

        return draw

    def label(
        self, nodes: dict[GraphType, Any], edges: dict[GraphType, Any], metadata: Any
    ) -> None:
        store = nodes[self._kind]
        store["input_id"], store["seed_time"] = metadata[:2]
        store["batch_size"] = len(metadata[0])


def _seeds(
    contents: GraphData, given: Any, replicated: bool
) -> tuple[GraphType, torch.Tensor, torch.Tensor]:
    """Their type, the seeds on the host, and the ``input_id`` of each."""
    kind = None
    if isinstance(given, str):
        kind, given = given, None
    elif isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str | None):
        kind, given = given
    if kind not in contents.counts:
        if not contents.hetero:
            raise KeyError(f"input_nodes names type {kind!r}, but the graph has no node types")
        known = ", ".join(contents.counts)
        if kind is None:
            raise ValueError(f"input_nodes must be a type, or (type, nodes); the types are {known}")
        raise KeyError(f"input_nodes names type {kind!r}, but the types are {known}")
    check_given(given, "input_nodes", replicated=replicated)
    count = contents.counts[kind]
    nodes = torch.arange(count) if given is None else as_tensor(given, "input_nodes").cpu()
    if nodes.dtype is torch.bool:
        nodes = one_each(nodes, "the mask input_nodes", count, "nodes").nonzero().view(-1)
        return kind, nodes, nodes
    return kind, as_ids(nodes, "input_nodes", count).clone(), torch.arange(len(nodes))
