"""The loader of batches around links."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch_geometric.data import EdgeLayout
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.graph.sampling.inputs.exclusion import ExcludedTypes, excluded_types, links_to_exclude
from spanmem.graph.sampling.negatives import NegativePool, NegativeSampler, seeds_for_links
from spanmem.pyg._conversion.edge_layouts import as_pair, in_layout
from spanmem.pyg._conversion.tensors import as_ids, host_copy, one_each
from spanmem.pyg._data.graph_data import GraphData, GraphType, ends_of
from spanmem.pyg._loaders.arguments import by_name
from spanmem.pyg._loaders.base import BaseLoader
from spanmem.pyg._loaders.batches import SampleStep
from spanmem.pyg._loaders.inputs import agreed, check_given, times_of
from spanmem.pyg._sampling.exclusion import Excluded
from spanmem.pyg._sampling.options import sampler_settings
from spanmem.pyg._sampling.sampler import SubgraphSampler
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.torch._interop.device import device_of

_OF_PAIRS = ("edge_label_index", "edge_label", "edge_label_time")


class LinkNeighborLoader(BaseLoader, pyg.LinkNeighborLoader):  # type: ignore[misc]
    """PyG's, for all ranks together, in the way of `NeighborLoader`.

    ``edge_label_index`` is all the links, the same on every rank, as are their labels and times.
    With ``replicated=False``, each rank gives its own. ``exclude`` and ``reverse_edge_type`` leave
    a batch's links out of its subgraph, as in `Graph.sample_links`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        exclude: str | None = None,
        reverse_edge_type: Any = None,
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
        negatives = ("binary", neg_sampling_ratio) if neg_sampling_ratio else neg_sampling
        given = _LinkArguments(
            links=edge_label_index,
            labels=edge_label,
            times=edge_label_time,
            ids=input_id,
            negatives=negatives,
            replicated=replicated,
            exclude=exclude,
            reverse_type=reverse_edge_type,
        )
        super().__init__(named, kwargs, functools.partial(_LinkInputs, given))
        self.link_sampler = sampler_settings(self._wishes)
        self.neg_sampling = NegativeSampling.cast(negatives)


@dataclass(frozen=True)
class _LinkArguments:
    links: Any
    labels: Any
    times: Any
    ids: Any
    negatives: Any
    replicated: bool
    exclude: Any
    reverse_type: Any


class _LinkInputs:
    """The links stay on the host, where their negatives are drawn."""

    def __init__(
        self, given: _LinkArguments, ctx: Context, contents: GraphData, drawer: SubgraphSampler
    ) -> None:
        self._drawer, self._device = drawer, device_of(ctx)
        self._kind, links = check_consistent(
            ctx,
            lambda: _typed(contents, given.links),
            lambda found: f"{'all' if found[1] is None else 'some'} links of type {found[0]}",
        )
        check_given(links, "edge_label_index", replicated=given.replicated)
        if self._kind not in contents.graphs:
            contents.template.get_edge_store(*self._kind)
        self._ends = ends_of(self._kind)
        counts = [contents.counts[end] for end in self._ends]
        if links is None:
            links = in_layout(contents.graphs[self._kind], EdgeLayout.COO)
        node_times = {
            end: _numbers(drawer.times_of(end, torch.arange(count)))
            for end, count in zip(self._ends, counts, strict=True)
            if end in drawer.node_times and given.negatives is not None
        }

        def read() -> None:
            pair = zip(as_pair(links, "edge_label_index"), counts, strict=True)
            src, dst = (as_ids(end, "edge_label_index", count) for end, count in pair)
            self._src = src.to("cpu", copy=True)
            self._dst = one_each(dst, "the second row of edge_label_index", len(src), "links")
            self._negatives = _negatives(given.negatives, counts, map(node_times.get, self._ends))
            self._labels = _labels(given.labels, len(src), self._negatives)
            self._times = times_of(given.times, "edge_label_time", len(src), drawer.temporal)
            if self._times is None and drawer.temporal:
                raise ValueError("time_attr needs edge_label_time, a time for each link")
            ids = torch.arange(len(src)) if given.ids is None else given.ids
            self._ids = one_each(ids, "input_id", len(src), "links")

        check_consistent(ctx, read)
        columns = self._src, self._dst, self._labels, self._times, self._ids
        agreed(ctx, "edge_label_index", self._kind, *columns, replicated=given.replicated)
        if self._negatives and self._labels is not None:
            self._labels = _above_zero(ctx, self._labels)
        self._triplets = bool(self._negatives and self._negatives.triplets)
        self._excluded_types = check_consistent(
            ctx,
            lambda: _excluded_types(contents, self._kind, given),
            lambda _: f"exclude={given.exclude!r} and reverse_edge_type={given.reverse_type!r}",
        )
        self._excludes = given.exclude is not None
        if self._excludes:
            none = self._src.numpy()[:0]
            drawer.check_arguments(self._excluded(none, none))

    def __len__(self) -> int:
        return len(self._src)

    def to_pyg(self) -> EdgeSamplerInput:
        columns = self._ids, self._src, self._dst, self._labels, self._times
        return EdgeSamplerInput(*map(host_copy, columns), input_type=self._kind)

    def epoch(self, order: Array) -> SampleStep:
        return lambda part, seed: self._draw(order[part], seed)

    def _draw(self, picks: Array, seed: int) -> TypedSubgraph:
        drawer, count, places = self._drawer, len(picks), torch.from_numpy(picks)
        times = None if self._times is None else self._times[places]
        src, dst = self._src.numpy()[picks], self._dst.numpy()[picks]
        moments = None if times is None else _numbers(times)
        ends = seeds_for_links(
            src, dst, moments, self._ends, self._negatives, seed, drawer.disjoint
        )
        seeds = {kind: self._here(ids) for kind, ids in ends.seeds.items()}
        seed_times = ends.times and {kind: self._here(each) for kind, each in ends.times.items()}
        excluded = self._excluded(src, dst) if self._excludes else None
        subgraph = drawer.draw(seeds, seed_times or None, seed, excluded)
        if subgraph.batch:
            links = self._here(ends.links)
            subgraph.batch = {kind: links[batch] for kind, batch in subgraph.batch.items()}
        index, total = self._here(ends.link_index), ends.link_index.shape[1]
        ids = self._here(self._ids[places])
        if self._negatives and self._triplets:
            false = index[1, count:].view(int(self._negatives.amount), count).T.squeeze(1)
            triplets = index[0, :count], index[1, :count], false.contiguous()
            subgraph.metadata = ids, *triplets, self._here(times)
            return subgraph
        labels = None if self._labels is None else self._labels[places]
        if labels is not None and total > count:
            labels = torch.cat([labels, labels.new_zeros((total - count, *labels.shape[1:]))])
        if times is not None and total > count:
            times = times[torch.arange(total) % count]
        subgraph.metadata = ids, index, self._here(labels), self._here(times)
        return subgraph

    def _excluded(self, src: Array, dst: Array) -> Excluded:
        found = links_to_exclude(self._excluded_types, src, dst)
        return {None: found} if self._kind is None else dict(found)

    def _here(self, values: Any) -> Any:
        if values is None:
            return None
        return torch.as_tensor(values).to(self._device, non_blocking=True)

    def label(
        self, nodes: dict[GraphType, Any], edges: dict[GraphType, Any], metadata: Any
    ) -> None:
        store = edges[self._kind]
        store["input_id"] = metadata[0]
        for place, name in enumerate(_OF_PAIRS, 1):
            store[name] = None if self._triplets else metadata[place]
        if self._triplets:
            sources, targets = (nodes[end] for end in self._ends)
            sources["src_index"], targets["dst_pos_index"], targets["dst_neg_index"] = metadata[1:4]
            sources["seed_time"] = targets["seed_time"] = metadata[4]


def _numbers(times: torch.Tensor) -> Array:
    return (times.double() if times.is_floating_point() else times.long()).numpy()


def _typed(contents: GraphData, given: Any) -> tuple[GraphType, Any]:
    """The links' type, and the links, or None for all edges of that type."""
    kind, paired = None, isinstance(given, tuple | list) and len(given) == 2
    if isinstance(given, str) or _is_a_type(given):
        kind, given = given, None
    elif paired and (isinstance(given[0], str | None) or _is_a_type(given[0])):
        kind, given = given
    if not contents.hetero:
        if kind is not None:
            raise KeyError(f"edge_label_index names type {kind}, but the graph has no edge types")
        return None, given
    known = ", ".join(map(str, contents.graphs))
    if kind is None:
        raise ValueError(
            f"edge_label_index must be a type, or (type, links); the types are {known}"
        )
    if not contents.graphs and given is not None:
        return _new_type(contents, kind if isinstance(kind, str) else tuple(kind)), given
    return _edge_type(contents, kind, "edge_label_index"), given


def _edge_type(contents: GraphData, given: Any, what: str) -> GraphType:
    """Return the edge type that is given in full, by its name or by its two ends, as in PyG."""
    name = tuple(given) if isinstance(given, list) else given
    fitting = [each for each in contents.graphs if name in (each, each[1], each[::2])]
    if len(fitting) != 1:
        known = ", ".join(map(str, contents.graphs))
        raise KeyError(f"{what} names type {given!r}, but the types are {known}")
    return fitting[0]


def _excluded_types(contents: GraphData, kind: GraphType, given: _LinkArguments) -> ExcludedTypes:
    """Return the edge types from which a batch's links and their reverses are removed."""
    if not contents.hetero:
        return excluded_types(None, None, given.exclude, given.reverse_type)
    reverse = given.reverse_type
    if reverse is not None:
        reverse = _edge_type(contents, reverse, "reverse_edge_type")
    return excluded_types(list(contents.graphs), kind, given.exclude, reverse)


def _new_type(contents: GraphData, name: Any) -> GraphType:
    """Return the type of links in a graph with no edge types. PyG calls an unnamed one "to"."""
    if isinstance(name, str) or len(name) not in (2, 3):
        raise KeyError(f"the graph has no edge types, so give the links' in full, not {name!r}")
    for end in (name[0], name[-1]):
        if end not in contents.counts:
            known = ", ".join(contents.counts)
            raise KeyError(f"edge_label_index names nodes {end!r}, but the node types are {known}")
    return name if len(name) == 3 else (name[0], "to", name[1])


def _is_a_type(given: Any) -> bool:
    return isinstance(given, tuple | list) and {*map(type, given)} == {str}


def _negatives(given: Any, counts: list[int], times: Any) -> NegativeSampler | None:
    if (wanted := NegativeSampling.cast(given)) is None:
        return None
    pools = []
    for name, count, moments in zip(("src_weight", "dst_weight"), counts, times, strict=True):
        if (weights := getattr(wanted, name)) is not None:
            weights = one_each(weights, name, count, "nodes").double().numpy()
        pools.append(NegativePool(count, weights, moments, name))
    return NegativeSampler(wanted.amount, wanted.mode.value, *pools)


def _labels(given: Any, count: int, negatives: NegativeSampler | None) -> torch.Tensor | None:
    if negatives and negatives.triplets:
        if given is not None:
            raise ValueError("triplets have no edge_label; use src_index and the dst indices")
        return None
    if given is None:
        return torch.ones(count) if negatives else None
    return one_each(given, "edge_label", count, "links", flat=False)


def _above_zero(ctx: Context, labels: torch.Tensor) -> torch.Tensor:
    """Leave label 0 to the negatives: as in PyG, labels that start from 0 go up by one.

    All ranks call this together, since one rank's share may lack the least label.
    """
    minima = all_gather(labels.min().item() if labels.numel() else None, ctx)
    least = min((each for each in minima if each is not None), default=None)
    return labels + 1 if least == 0 else labels
