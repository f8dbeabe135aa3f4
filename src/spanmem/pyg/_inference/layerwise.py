"""Runs a model over a whole graph, one layer at a time, into distributed tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.pyg._conversion.dist_tensors import write
from spanmem.pyg._data.graph_data import GraphData, GraphType, ends_of
from spanmem.pyg._data.reading import contents_of, context_of
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._inference.layers import Layer, check_takes_dicts, layers_of
from spanmem.pyg._inference.probes import probe_batches
from spanmem.pyg._inference.receptive_field import ReceptiveField, receptive_field, traced_modules
from spanmem.pyg._sampling.options import SamplerOptions
from spanmem.pyg._sampling.sampler import Seeds, SubgraphSampler
from spanmem.pyg._sampling.subgraph import TypedSubgraph
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of

_Readers = dict[GraphType, Callable[[torch.Tensor], torch.Tensor]]
"""For each type of node, a function from ids to rows."""
_Rows = dict[GraphType, torch.Tensor]
_PROBE_FANOUT = 8


def infer_layerwise(
    model: Any,
    data: Any,
    x: Any = "x",
    *,
    batch_size: int = 1024,
    edge_attrs: Sequence[str] = (),
    hops: int | None = None,
    layout: str = "auto",
    location: str = "auto",
    ctx: Context | None = None,
) -> Any:
    """Return a `DistTensor` of the model's output for every node, or a dict of them by node type.

    All ranks call this together, with equal models on their devices. Each computes a share of each
    layer from all of a node's neighbours. Two layers' outputs are held at a time, with ``layout``
    and ``location``. The caller owns the result.

    ``model`` is one of PyG's ``BasicGNN`` models, or a list of layers that are called as
    ``layer(x, edge_index, *edge_attrs)``, with dicts by type for a heterogeneous graph. ``data`` is
    what a loader takes. ``x`` names the first layer's input among its attributes, or is a tensor, a
    `DistTensor`, or a function of node ids such as an `Embedding`; or a dict of those by type.
    ``hops`` is how far a layer reads: by default 1, and 2 for one that normalises by degrees.
    """
    ctx = context_of(data, ctx)

    def read_layers() -> list[Layer]:
        whole_number("batch_size", batch_size, 1)
        if hops is not None:
            whole_number("hops", hops, 1)
        return layers_of(model, has_edge_attrs=bool(edge_attrs))

    def gist(layers: list[Layer]) -> str:
        return f"{batch_size=}, {hops=} and {len(layers)} layers"

    layers = check_consistent(ctx, read_layers, gist)
    ctx.runtime.activate()
    with contextlib.closing(LoaderResources(ctx)) as holdings, torch.no_grad():
        contents = contents_of(ctx, data, holdings)
        if contents.hetero:
            check_consistent(ctx, lambda: check_takes_dicts(model))
        readers = check_consistent(
            ctx, lambda: _readers(contents, x), lambda found: f"x for {list(found)}"
        )
        check_consistent(ctx, lambda: _check_edge_attrs(contents, edge_attrs))
        options = {"layout": layout, "location": location}
        steps = max(-(-sum(contents.counts.values()) // (batch_size * ctx.size)), 1)
        runner = _LayerRunner(ctx, contents, holdings, steps, edge_attrs, options)
        probes = probe_batches(contents, steps * ctx.size, device_of(ctx))
        outputs: dict[GraphType, DistTensor] = {}
        for number, layer in enumerate(layers):
            with contextlib.ExitStack() as inputs:
                for tensor in outputs.values():
                    inputs.enter_context(tensor)
                field = runner.trace(layer, readers, probes[0], hops)
                runner.check_field(number, layer, field, readers, probes)
                outputs = runner.run(layer, field, readers)
            readers = {kind: tensor.gather for kind, tensor in outputs.items()}
    return outputs if contents.hetero else outputs[None]


@dataclass(frozen=True)
class _LayerRunner:
    """Runs a layer over all the nodes in ``steps`` batches a rank. All ranks call it together."""

    ctx: Context
    contents: GraphData
    holdings: LoaderResources
    steps: int
    edge_attrs: Sequence[str]
    tensor_options: dict[str, Any]

    def trace(
        self, layer: Layer, readers: _Readers, seeds: Seeds, hops: int | None
    ) -> ReceptiveField:
        """Run the layer on one small batch, to check its modules and learn how far they read."""
        modules = []

        def traced(*arguments: Any) -> Any:
            with traced_modules() as called:
                rows = layer(*arguments)
            modules.extend(called)
            return rows

        self._apply(traced, self._drawer([_PROBE_FANOUT]), readers, seeds)
        return check_consistent(self.ctx, lambda: receptive_field(modules, hops), str)

    def check_field(
        self,
        number: int,
        layer: Layer,
        field: ReceptiveField,
        readers: _Readers,
        probes: list[Seeds],
    ) -> None:
        """Refuse a layer whose rows change when a batch gains a hop and changes its order."""
        fanouts = [_PROBE_FANOUT] * field.hops
        drawer, deeper_drawer = self._drawer(fanouts), self._drawer([*fanouts, 2])
        differs = False
        for seeds in probes:
            rows = self._apply(layer, drawer, readers, seeds, field.last_hop_for_degrees)
            # A node gets the same draws in a hop, wherever it is in the batch.
            flipped = {kind: ids.flip(0) for kind, ids in seeds.items()}
            deeper = self._apply(layer, deeper_drawer, readers, flipped)
            differs |= any(_differ(part, deeper[kind].flip(0)) for kind, part in rows.items())
        if any(all_gather(differs, self.ctx)):
            raise ValueError(
                f"layer {number} gives a node other rows when the batch reaches beyond "
                f"{field.hops} hop(s), so it would differ from a full pass. If it reads further, "
                "or its neighbours' degrees, give a larger hops=. It cannot drop out, cache its "
                "edges, or normalise over the graph's nodes"
            )

    def run(
        self, layer: Layer, field: ReceptiveField, readers: _Readers
    ) -> dict[GraphType, DistTensor]:
        drawer = self._drawer([-1] * field.hops)
        outputs: dict[GraphType, DistTensor] = {}
        with contextlib.ExitStack() as on_error:
            for step in range(self.steps):
                seeds = self._seeds(step)
                rows = self._apply(layer, drawer, readers, seeds, field.last_hop_for_degrees)
                if step == 0:
                    for kind, part in rows.items():
                        shape = self.contents.counts[kind], *part.shape[1:]
                        tensor = DistTensor(shape, part.dtype, ctx=self.ctx, **self.tensor_options)
                        outputs[kind] = on_error.enter_context(tensor)
                for kind, tensor in outputs.items():
                    write(tensor, seeds[kind], rows[kind])
            on_error.pop_all()
        return outputs

    def _drawer(self, fanouts: list[int]) -> SubgraphSampler:
        return SubgraphSampler(self.ctx, self.contents, SamplerOptions(fanouts), self.holdings)

    def _seeds(self, step: int) -> Seeds:
        """Return some nodes of each type. Node 0 stands in for none, which a layer may refuse."""
        seeds = {}
        for kind, count in self.contents.counts.items():
            own = even_share(count, self.ctx.rank * self.steps + step, self.ctx.size * self.steps)
            own = own or range(min(count, 1))
            seeds[kind] = torch.arange(own.start, own.stop, device=device_of(self.ctx))
        return seeds

    def _apply(
        self,
        layer: Layer,
        drawer: SubgraphSampler,
        readers: _Readers,
        seeds: Seeds,
        merge_last_hop: bool = False,
    ) -> _Rows:
        """Return the layer's rows for the seeds, of each type for which it gives any."""
        subgraph = drawer.draw(seeds, None, 0)
        if merge_last_hop:
            _merge_last_hop(subgraph)
        arguments = [
            {kind: read(subgraph.nodes[kind]) for kind, read in readers.items()},
            subgraph.edge_index,
        ]
        for name in self.edge_attrs:
            groups = self.contents.edge_attrs.items()
            arguments.append(
                {k: group[name].take(subgraph.edge_ids[k]) for k, group in groups if name in group}
            )

        def call() -> _Rows:
            if self.contents.hetero:
                rows = layer(*arguments)
            else:
                rows = {None: layer(*(argument[None] for argument in arguments))}
            _check_rows(rows, subgraph.nodes)
            return {kind: rows[kind][: len(ids)] for kind, ids in seeds.items() if kind in rows}

        return on_all_ranks(self.ctx, call)


def _merge_last_hop(subgraph: TypedSubgraph) -> None:
    """Let the first node that the last hop added stand for all of those, in place.

    Every other node keeps its degree, and the features of the merged ones need not be read.
    """
    stand_ins = {kind: sum(counts[:-1]) for kind, counts in subgraph.num_sampled_nodes.items()}
    for kind, stand_in in stand_ins.items():
        subgraph.nodes[kind] = subgraph.nodes[kind][: stand_in + 1]
    for edge_type, edge_index in subgraph.edge_index.items():
        source_type, _ = ends_of(edge_type)
        edge_index[0].clamp_(max=stand_ins[source_type])


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether they differ by more than rounding can, even under autocast."""
    rounding = 8 * torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    first, second = first.float(), second.float()
    return bool((first - second).norm() > max(0.01, rounding) * first.norm())


def _check_rows(rows: Any, nodes: Seeds) -> None:
    if not isinstance(rows, Mapping):
        raise TypeError(f"a layer must give a dict by node type, not {rows!r:.80}")
    for kind, part in rows.items():
        if kind not in nodes:
            raise KeyError(f"a layer gave rows for {kind!r}, but the node types are {list(nodes)}")
        if not isinstance(part, torch.Tensor):
            raise TypeError(f"a layer must give a tensor, not {part!r:.80}")
        if part.shape[:1] != (len(nodes[kind]),):
            raise ValueError(
                f"a layer must give a row for each of its {len(nodes[kind]):,} nodes, but gave "
                f"shape {tuple(part.shape)}"
            )


def _check_edge_attrs(contents: GraphData, names: Sequence[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"edge_attrs is a list of names, such as [{names!r}]")
    known = sorted({name for group in contents.edge_attrs.values() for name in group})
    for name in names:
        if name not in known:
            raise KeyError(f"edge_attrs has {name!r}, but the edges' attributes are {known}")


def _readers(contents: GraphData, x: Any) -> _Readers:
    """Return how to read the first layer's input."""
    if isinstance(x, str):
        having = [kind for kind, group in contents.node_attrs.items() if x in group]
        x = dict.fromkeys(having or contents.counts, x)
    elif not contents.hetero:
        x = {None: x}
    elif not isinstance(x, Mapping | torch.nn.ModuleDict):
        raise TypeError(f"x must be an attribute's name or a dict by node type, not {x!r:.80}")
    return {kind: _reader(contents, kind, source) for kind, source in x.items()}


def _reader(contents: GraphData, kind: GraphType, source: Any) -> Callable[[torch.Tensor], Any]:
    if kind not in contents.counts:
        raise KeyError(f"x names type {kind!r}, but the node types are {list(contents.counts)}")
    if isinstance(source, str):
        attributes = contents.node_attrs[kind]
        if source not in attributes:
            raise KeyError(f"x is {source!r}, but the nodes' attributes are {sorted(attributes)}")
        return attributes[source].take
    if callable(source):
        return source  # type: ignore[no-any-return]
    if not isinstance(source, DistTensor | torch.Tensor):
        raise TypeError(
            f"x must be a name, a tensor, a DistTensor or a function of ids, not {source!r:.80}"
        )
    if len(source) != contents.counts[kind]:
        raise ValueError(f"x has {len(source):,} rows, for {contents.counts[kind]:,} nodes")
    if isinstance(source, DistTensor):
        return source.gather
    return lambda ids: source[ids.to(source.device)].to(ids.device)
