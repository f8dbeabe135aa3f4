"""Splits a model into the layers that inference runs one at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn.models.basic_gnn import BasicGNN

from spanmem.pyg._inference.receptive_field import check_module
from spanmem.pyg._torch_internals import uncompiled

Layer = Callable[..., Any]
"""A function of ``x``, ``edge_index`` and any edge attributes, which gives a row for each node."""


def layers_of(model: Any, *, has_edge_attrs: bool) -> list[Layer]:
    """Split a ``BasicGNN`` into its layers, or check a list of them."""
    model = _unwrapped(model)
    if isinstance(model, BasicGNN):
        _check_basic_gnn(model, has_edge_attrs)
        return [functools.partial(_basic_gnn_layer, model, n) for n in range(len(model.convs))]
    if isinstance(model, torch.fx.GraphModule):
        raise TypeError(
            "a model from to_hetero cannot be split into its layers; give a list with a HeteroConv "
            "or a to_hetero module for each layer, or give [model] with its depth as hops="
        )
    layers = list(model) if isinstance(model, Iterable) else []
    if not layers or not all(map(callable, layers)):
        raise TypeError(
            "model must be one of PyG's BasicGNN models, or a list with a function of x and "
            f"edge_index for each layer, not {model!r:.80}"
        )
    return [_unwrapped(layer) for layer in layers]


def check_takes_dicts(model: Any) -> None:
    """Refuse a model that cannot run on a heterogeneous graph."""
    model = _unwrapped(model)
    if isinstance(model, BasicGNN):
        raise TypeError(
            f"{type(model).__name__} is for a homogeneous graph, but this one has types; give a "
            "list of layers that take and give dicts by type, as HeteroConv does"
        )


def _unwrapped(model: Any) -> Any:
    """Return the module inside any wrappers of DDP and ``torch.compile``."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    inner = uncompiled(model)
    return model if inner is None else _unwrapped(inner)


def _basic_gnn_layer(model: Any, number: int, x: torch.Tensor, edge_index: torch.Tensor) -> Any:
    return model.inference_per_layer(number, x, edge_index, len(x))


def _check_basic_gnn(model: Any, has_edge_attrs: bool) -> None:
    for module in model.modules():
        check_module(module)
    if model.jk_mode not in (None, "last"):
        raise ValueError(f"jk={model.jk_mode!r} needs all layers at once; only 'last' does not")
    if has_edge_attrs:
        raise ValueError(
            "a BasicGNN's layers take no edge attributes one by one; give a list with a function "
            "for each layer"
        )
