"""Runs a model over a whole graph, one layer at a time, into distributed tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.reading import context_of, read_graph_data
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._inference.features import feature_readers
from spanmem.pyg._inference.layers import Layer, check_takes_dicts, layers_of
from spanmem.pyg._inference.probes import probe_batches
from spanmem.pyg._inference.runner import LayerRunner
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of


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

    def describe(layers: list[Layer]) -> str:
        return f"{batch_size=}, {hops=} and {len(layers)} layers"

    layers = check_consistent(ctx, read_layers, describe)
    ctx.runtime.activate()
    with contextlib.closing(LoaderResources(ctx)) as resources, torch.no_grad():
        graph_data = read_graph_data(ctx, data, resources)
        if graph_data.is_hetero:
            check_consistent(ctx, lambda: check_takes_dicts(model))
        readers = check_consistent(
            ctx, lambda: feature_readers(graph_data, x), lambda found: f"x for {list(found)}"
        )
        check_consistent(ctx, lambda: _check_edge_attrs(graph_data, edge_attrs))

        total_nodes = sum(graph_data.num_nodes.values())
        steps = max(-(-total_nodes // (batch_size * ctx.size)), 1)
        runner = LayerRunner(
            ctx=ctx,
            data=graph_data,
            resources=resources,
            steps=steps,
            edge_attrs=edge_attrs,
            tensor_options={"layout": layout, "location": location},
        )
        probes = probe_batches(graph_data, steps * ctx.size, device_of(ctx))
        outputs: dict[GraphType, DistTensor] = {}
        for number, layer in enumerate(layers):
            # The previous layer's outputs are closed once this one has run, or has failed.
            with contextlib.ExitStack() as inputs:
                for tensor in outputs.values():
                    inputs.enter_context(tensor)
                field = runner.trace(layer, readers, probes[0], hops)
                runner.check_field(number, layer, field, readers, probes)
                outputs = runner.run(layer, field, readers)
            readers = {node_type: tensor.gather for node_type, tensor in outputs.items()}
    return outputs if graph_data.is_hetero else outputs[None]


def _check_edge_attrs(data: GraphData, names: Sequence[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"edge_attrs is a list of names, such as [{names!r}]")
    known = sorted({name for group in data.edge_attrs.values() for name in group})
    for name in names:
        if name not in known:
            raise KeyError(f"edge_attrs has {name!r}, but the edges' attributes are {known}")
