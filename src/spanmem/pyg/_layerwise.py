"""Runs a model over a whole graph, one layer at a time, into distributed tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanmem.collectives.cutting import even_share
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.files.agreement import alike, on_all_ranks
from spanmem.pyg._contents import Contents, Kind
from spanmem.pyg._drawing import Drawer, Seeds
from spanmem.pyg._holdings import Holdings
from spanmem.pyg._layers import Layer, layers_of
from spanmem.pyg._reading import contents_of, context_of
from spanmem.pyg._wishes import Wishes
from spanmem.pyg._writing import write
from spanmem.store.tensor import DistTensor
from spanmem.torch._device import device_of

_Readers = dict[Kind, Callable[[torch.Tensor], torch.Tensor]]
"""For each type of node, a function from ids to rows."""
_Rows = dict[Kind, torch.Tensor]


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
    ``hops`` is how far a layer reads: by default 1, and 2 for one that has a ``GCNConv``.
    """
    ctx = context_of(data, ctx)

    def read_layers() -> list[Layer]:
        whole_number("batch_size", batch_size, 1)
        return layers_of(model, hops, has_edge_attrs=bool(edge_attrs))

    def gist(layers: list[Layer]) -> str:
        return f"{batch_size=} and layers of {[layer.hops for layer in layers]} hops"

    layers = alike(ctx, read_layers, gist)
    ctx._manager.activate()
    with contextlib.closing(Holdings(ctx)) as holdings, torch.no_grad():
        contents = contents_of(ctx, data, holdings)
        readers = alike(ctx, lambda: _readers(contents, x), lambda found: f"x for {list(found)}")
        alike(ctx, lambda: _check_edge_attrs(contents, edge_attrs))
        options = {"layout": layout, "location": location}
        sweep = _Sweep(ctx, contents, holdings, batch_size, edge_attrs, options)
        outputs: dict[Kind, DistTensor] = {}
        for number, layer in enumerate(layers):
            with contextlib.ExitStack() as inputs:
                for tensor in outputs.values():
                    inputs.enter_context(tensor)
                outputs = sweep.run(number, layer, readers)
            readers = {kind: tensor.gather for kind, tensor in outputs.items()}
    return outputs if contents.hetero else outputs[None]


@dataclass(frozen=True)
class _Sweep:
    """One layer's pass over all the nodes. All ranks call its methods together."""

    ctx: Context
    contents: Contents
    holdings: Holdings
    batch_size: int
    edge_attrs: Sequence[str]
    tensor_options: dict[str, Any]

    def run(self, number: int, layer: Layer, readers: _Readers) -> dict[Kind, DistTensor]:
        counts = self.contents.counts
        steps = max(-(-sum(counts.values()) // (self.batch_size * self.ctx.size)), 1)
        drawer = self._drawer([-1] * layer.hops)
        outputs: dict[Kind, DistTensor] = {}
        with contextlib.ExitStack() as on_error:
            for step in range(steps):
                seeds = self._seeds(step, steps)
                rows = self._apply(layer, drawer, readers, seeds)
                if step == 0:
                    self._check_reach(number, layer, readers, seeds, rows)
                    for kind, part in rows.items():
                        shape = counts[kind], *part.shape[1:]
                        tensor = DistTensor(shape, part.dtype, ctx=self.ctx, **self.tensor_options)
                        outputs[kind] = on_error.enter_context(tensor)
                for kind, tensor in outputs.items():
                    write(tensor, seeds[kind], rows[kind])
            on_error.pop_all()
        return outputs

    def _drawer(self, fanouts: list[int]) -> Drawer:
        return Drawer(self.ctx, self.contents, Wishes(fanouts), self.holdings)

    def _seeds(self, step: int, steps: int) -> Seeds:
        """Return some nodes of each type. Node 0 stands in for none, which a layer may refuse."""
        seeds = {}
        for kind, count in self.contents.counts.items():
            own = even_share(count, self.ctx.rank * steps + step, self.ctx.size * steps)
            own = own or range(min(count, 1))
            seeds[kind] = torch.arange(own.start, own.stop, device=device_of(self.ctx))
        return seeds

    def _apply(self, layer: Layer, drawer: Drawer, readers: _Readers, seeds: Seeds) -> _Rows:
        """Return the layer's rows for the seeds, of each type for which it gives any."""
        subgraph = drawer.draw(seeds, None, 0)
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
                rows = layer.apply(*arguments)
            else:
                rows = {None: layer.apply(*(argument[None] for argument in arguments))}
            _check_rows(rows, subgraph.nodes)
            return {kind: rows[kind][: len(ids)] for kind, ids in seeds.items() if kind in rows}

        return on_all_ranks(self.ctx, call)

    def _check_reach(
        self, number: int, layer: Layer, readers: _Readers, seeds: Seeds, rows: _Rows
    ) -> None:
        """Refuse a layer whose rows change when the batch gains edges beyond its hops."""
        deeper = self._apply(layer, self._drawer([-1] * layer.hops + [2]), readers, seeds)

        def compare() -> None:
            if any(_differ(part, deeper[kind]) for kind, part in rows.items()):
                raise ValueError(
                    f"layer {number} gives a node other rows when the batch reaches beyond "
                    f"{layer.hops} hop(s), so it would differ from a full pass. If it reads "
                    "further, or its neighbours' degrees, give a larger hops=. It cannot drop out, "
                    "or normalise over the graph's nodes"
                )

        on_all_ranks(self.ctx, compare)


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


def _check_edge_attrs(contents: Contents, names: Sequence[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"edge_attrs is a list of names, such as [{names!r}]")
    known = sorted({name for group in contents.edge_attrs.values() for name in group})
    for name in names:
        if name not in known:
            raise KeyError(f"edge_attrs has {name!r}, but the edges' attributes are {known}")


def _readers(contents: Contents, x: Any) -> _Readers:
    """Return how to read the first layer's input."""
    if isinstance(x, str):
        having = [kind for kind, group in contents.node_attrs.items() if x in group]
        x = dict.fromkeys(having or contents.counts, x)
    elif not contents.hetero:
        x = {None: x}
    elif not isinstance(x, Mapping | torch.nn.ModuleDict):
        raise TypeError(f"x must be an attribute's name or a dict by node type, not {x!r:.80}")
    return {kind: _reader(contents, kind, source) for kind, source in x.items()}


def _reader(contents: Contents, kind: Kind, source: Any) -> Callable[[torch.Tensor], Any]:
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
