"""A link loader's links, labels and negatives, and the subgraph around each step's share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch_geometric.data import EdgeLayout
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.exclusion import ExcludedTypes, excluded_types, links_to_exclude
from spanmem.graph.sampling.negatives import NegativePool, NegativeSampler, seeds_for_links
from spanmem.pyg._conversion.edge_layouts import as_pair, gather_edges
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types
from spanmem.pyg._conversion.tensors import as_ids, host_copy, one_per_item
from spanmem.pyg._data.graph_data import GraphData, Storages
from spanmem.pyg._loaders.batches import SampleStep
from spanmem.pyg._loaders.inputs import check_given, check_inputs_agree, read_input_times
from spanmem.pyg._loaders.link_types import find_edge_type, split_edge_type
from spanmem.pyg._sampling.exclusion import ExcludedLinks
from spanmem.pyg._sampling.sampler import SubgraphSampler
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.torch._interop.device import device_of


@dataclass(frozen=True)
class LinkArguments:
    """The arguments of a `LinkNeighborLoader` that give its inputs, not yet checked."""

    links: Any
    labels: Any
    times: Any
    input_ids: Any
    negatives: Any
    replicated: bool
    exclude: Any
    reverse_type: Any


class LinkInputs:
    """The `LoaderInputs` of a `LinkNeighborLoader`. All ranks make one together.

    The links stay on the host, where their negatives are drawn.
    """

    _src: torch.Tensor
    _dst: torch.Tensor
    _labels: torch.Tensor | None
    _times: torch.Tensor | None
    _input_ids: torch.Tensor
    _negatives: NegativeSampler | None

    def __init__(
        self, arguments: LinkArguments, ctx: Context, data: GraphData, sampler: SubgraphSampler
    ) -> None:
        self._sampler = sampler
        self._device = device_of(ctx)
        self._edge_type, links = _find_links(ctx, data, arguments)
        self._node_types = endpoint_types(self._edge_type)

        # A negative may only be a node that exists at its link's time.
        node_times = {}
        for node_type in self._node_types:
            if arguments.negatives is not None and node_type in sampler.node_times:
                all_nodes = torch.arange(data.num_nodes[node_type])
                node_times[node_type] = _times_to_numpy(sampler.times_of(node_type, all_nodes))
        check_consistent(ctx, lambda: self._read_columns(arguments, links, data, node_times))
        columns = self._src, self._dst, self._labels, self._times, self._input_ids
        check_inputs_agree(
            ctx, "edge_label_index", self._edge_type, *columns, replicated=arguments.replicated
        )
        if self._negatives and self._labels is not None:
            self._labels = _shift_above_zero(ctx, self._labels)
        self._is_triplets = bool(self._negatives and self._negatives.triplets)

        exclude, reverse_type = arguments.exclude, arguments.reverse_type
        self._excluded_types = check_consistent(
            ctx,
            lambda: _excluded_types(data, self._edge_type, exclude, reverse_type),
            lambda _: f"exclude={exclude!r} and reverse_edge_type={reverse_type!r}",
        )
        self._excludes_links = exclude is not None
        if self._excludes_links:
            no_links = self._src.numpy()[:0]
            sampler.check_arguments(self._excluded_links(no_links, no_links))

    def _read_columns(
        self,
        arguments: LinkArguments,
        links: Any,
        data: GraphData,
        node_times: dict[GraphType, Array],
    ) -> None:
        """Check the links and all that goes with each, and keep host copies."""
        source_type, target_type = self._node_types
        num_sources = data.num_nodes[source_type]
        num_targets = data.num_nodes[target_type]
        src, dst = as_pair(links, "edge_label_index")
        src = as_ids(src, "edge_label_index", num_sources)
        dst = as_ids(dst, "edge_label_index", num_targets)
        count = len(src)
        self._src = src.to("cpu", copy=True)
        self._dst = one_per_item(dst, "the second row of edge_label_index", count, "links")

        self._negatives = None
        wanted = NegativeSampling.cast(arguments.negatives)
        if wanted is not None:
            sources = _negative_pool(wanted, "src_weight", num_sources, node_times.get(source_type))
            targets = _negative_pool(wanted, "dst_weight", num_targets, node_times.get(target_type))
            self._negatives = NegativeSampler(wanted.amount, wanted.mode.value, sources, targets)
        self._labels = _read_labels(arguments.labels, count, self._negatives)

        is_temporal = self._sampler.is_temporal
        self._times = read_input_times(arguments.times, "edge_label_time", count, is_temporal)
        if self._times is None and is_temporal:
            raise ValueError("time_attr needs edge_label_time, a time for each link")
        input_ids = torch.arange(count) if arguments.input_ids is None else arguments.input_ids
        self._input_ids = one_per_item(input_ids, "input_id", count, "links")

    def __len__(self) -> int:
        return len(self._src)

    def to_pyg(self) -> EdgeSamplerInput:
        return EdgeSamplerInput(
            input_id=host_copy(self._input_ids),
            row=host_copy(self._src),
            col=host_copy(self._dst),
            label=host_copy(self._labels),
            time=host_copy(self._times),
            input_type=self._edge_type,
        )

    def start_epoch(self, order: Array) -> SampleStep:
        return lambda step, random_seed: self._sample(order[step], random_seed)

    def _sample(self, indices: Array, random_seed: int) -> TypedSubgraph:
        """Draw negatives for some links, and sample around the ends of them all."""
        selected = torch.from_numpy(indices)
        src = self._src.numpy()[indices]
        dst = self._dst.numpy()[indices]
        times = None if self._times is None else self._times[selected]
        ends = seeds_for_links(
            src,
            dst,
            None if times is None else _times_to_numpy(times),
            self._node_types,
            self._negatives,
            random_seed,
            self._sampler.is_disjoint,
        )
        seeds = {node_type: self._to_device(ids) for node_type, ids in ends.seeds.items()}
        seed_times = None
        if ends.times:
            seed_times = {kind: self._to_device(values) for kind, values in ends.times.items()}
        excluded = self._excluded_links(src, dst) if self._excludes_links else None
        subgraph = self._sampler.sample(seeds, seed_times, random_seed, excluded)
        if subgraph.batch:
            # The sampler numbers disjoint subgraphs by seed, but PyG numbers them by link.
            link_of_seed = self._to_device(ends.links)
            subgraph.batch = {kind: link_of_seed[batch] for kind, batch in subgraph.batch.items()}

        link_index = self._to_device(ends.link_index)
        if self._is_triplets:
            subgraph.metadata = self._triplet_metadata(selected, link_index, times)
        else:
            subgraph.metadata = self._pair_metadata(selected, link_index, times)
        return subgraph

    def _pair_metadata(
        self, selected: torch.Tensor, link_index: torch.Tensor, times: torch.Tensor | None
    ) -> tuple[Any, ...]:
        """Return PyG's metadata for labelled links. Any negatives follow them in ``link_index``."""
        positives = len(selected)
        total = link_index.shape[1]
        input_ids = self._to_device(self._input_ids[selected])
        labels = None if self._labels is None else self._labels[selected]
        if labels is not None and total > positives:
            labels = torch.cat([labels, labels.new_zeros((total - positives, *labels.shape[1:]))])
        if times is not None and total > positives:
            times = times[torch.arange(total) % positives]
        return input_ids, link_index, self._to_device(labels), self._to_device(times)

    def _triplet_metadata(
        self, selected: torch.Tensor, link_index: torch.Tensor, times: torch.Tensor | None
    ) -> tuple[Any, ...]:
        """Return PyG's metadata for triplets of a source, its target and its negative targets."""
        assert self._negatives is not None
        positives = len(selected)
        input_ids = self._to_device(self._input_ids[selected])
        src_index = link_index[0, :positives]
        dst_pos_index = link_index[1, :positives]
        negatives = link_index[1, positives:].view(int(self._negatives.amount), positives)
        dst_neg_index = negatives.T.squeeze(1).contiguous()
        return input_ids, src_index, dst_pos_index, dst_neg_index, self._to_device(times)

    def add_metadata(self, nodes: Storages, edges: Storages, metadata: Any) -> None:
        storage = edges[self._edge_type]
        storage["input_id"] = metadata[0]
        # For triplets, setting None removes any attributes of these names that the data has.
        link_index, labels, times = (None, None, None) if self._is_triplets else metadata[1:4]
        storage["edge_label_index"] = link_index
        storage["edge_label"] = labels
        storage["edge_label_time"] = times
        if self._is_triplets:
            src_index, dst_pos_index, dst_neg_index, seed_time = metadata[1:5]
            sources, targets = (nodes[node_type] for node_type in self._node_types)
            sources["src_index"] = src_index
            targets["dst_pos_index"] = dst_pos_index
            targets["dst_neg_index"] = dst_neg_index
            sources["seed_time"] = seed_time
            targets["seed_time"] = seed_time

    def _excluded_links(self, src: Array, dst: Array) -> ExcludedLinks:
        found = links_to_exclude(self._excluded_types, src, dst)
        return {None: found} if self._edge_type is None else dict(found)

    def _to_device(self, values: Any) -> Any:
        if values is None:
            return None
        return torch.as_tensor(values).to(self._device, non_blocking=True)


def _find_links(ctx: Context, data: GraphData, arguments: LinkArguments) -> tuple[GraphType, Any]:
    """Return the links' type and the links, by default all of that type. All ranks call this."""

    def describe(found: tuple[GraphType, Any]) -> str:
        edge_type, links = found
        return f"{'all' if links is None else 'some'} links of type {edge_type}"

    edge_type, links = check_consistent(
        ctx, lambda: split_edge_type(data, arguments.links), describe
    )
    check_given(links, "edge_label_index", replicated=arguments.replicated)
    if edge_type not in data.graphs:
        data.template.get_edge_store(*edge_type)  # This makes a storage for the batches' labels.
    if links is None:
        links = gather_edges(data.graphs[edge_type], EdgeLayout.COO)
    return edge_type, links


def _excluded_types(
    data: GraphData, edge_type: GraphType, exclude: Any, reverse_type: Any
) -> ExcludedTypes:
    """Return the edge types from which a batch's links and their reverses are removed."""
    if not data.is_hetero:
        return excluded_types(None, None, exclude, reverse_type)
    if reverse_type is not None:
        reverse_type = find_edge_type(data, reverse_type, "reverse_edge_type")
    return excluded_types(list(data.graphs), edge_type, exclude, reverse_type)


def _times_to_numpy(times: torch.Tensor) -> Array:
    return (times.double() if times.is_floating_point() else times.long()).numpy()


def _negative_pool(
    wanted: NegativeSampling, weight_name: str, count: int, times: Array
) -> NegativePool:
    """Return the nodes from which one end of a negative is drawn, with that end's weights."""
    weights = getattr(wanted, weight_name)
    if weights is not None:
        weights = one_per_item(weights, weight_name, count, "nodes").double().numpy()
    return NegativePool(count, weights, times, weight_name)


def _read_labels(given: Any, count: int, negatives: NegativeSampler | None) -> torch.Tensor | None:
    if negatives and negatives.triplets:
        if given is not None:
            raise ValueError("triplets have no edge_label; use src_index and the dst indices")
        return None
    if given is None:
        return torch.ones(count) if negatives else None
    return one_per_item(given, "edge_label", count, "links", flat=False)


def _shift_above_zero(ctx: Context, labels: torch.Tensor) -> torch.Tensor:
    """Leave label 0 to the negatives: as in PyG, labels that start from 0 go up by one.

    All ranks call this together, since one rank's share may lack the lowest label.
    """
    minima = all_gather(labels.min().item() if labels.numel() else None, ctx)
    lowest = min((each for each in minima if each is not None), default=None)
    return labels + 1 if lowest == 0 else labels
