"""A model as a list of layers, each with the depth of neighbourhood that it reads."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GCNConv, norm
from torch_geometric.nn.models.basic_gnn import BasicGNN

from spanmem.config import whole_number


@dataclass(frozen=True)
class Layer:
    """``apply(x, edge_index, ...)`` gives a node's row from the nodes within ``hops`` of it."""

    apply: Callable[..., Any]
    hops: int


def layers_of(model: Any, hops: int | None, *, has_edge_attrs: bool) -> list[Layer]:
    """Split a ``BasicGNN`` into its layers, or check a list of them."""
    if hops is not None:
        whole_number("hops", hops, 1)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    if isinstance(model, BasicGNN):
        _check_basic(model, has_edge_attrs)
        return [
            Layer(functools.partial(_basic_layer, model, number), hops or _hops_of(conv))
            for number, conv in enumerate(model.convs)
        ]
    layers = list(model) if isinstance(model, Iterable) else []
    if not layers or not all(map(callable, layers)):
        raise TypeError(
            "model must be one of PyG's BasicGNN models, or a list with a function of x and "
            f"edge_index for each layer, not {model!r:.80}"
        )
    for layer in layers:
        _check_modules(layer)
    return [Layer(layer, hops or _hops_of(layer)) for layer in layers]


def _basic_layer(model: Any, number: int, x: torch.Tensor, edge_index: torch.Tensor) -> Any:
    return model.inference_per_layer(number, x, edge_index, len(x))


def _check_basic(model: Any, has_edge_attrs: bool) -> None:
    _check_modules(model)
    if model.jk_mode not in (None, "last"):
        raise ValueError(f"jk={model.jk_mode!r} needs all layers at once; only 'last' does not")
    if has_edge_attrs:
        raise ValueError(
            "a BasicGNN's layers take no edge attributes one by one; give a list with a function "
            "for each layer"
        )


def _check_modules(layer: Any) -> None:
    for module in _modules(layer):
        if module.training:
            raise ValueError(f"{type(module).__name__} is in training mode; call eval() first")
        if getattr(module, "cached", False) is True:
            raise ValueError(
                f"{type(module).__name__} would reuse one batch's edges for all; make it with "
                "cached=False"
            )
        if _normalises_over_nodes(module):
            raise ValueError(
                f"{type(module).__name__} normalises over all of a graph's nodes, which no batch "
                "has; use BatchNorm, or LayerNorm with mode='node'"
            )


def _normalises_over_nodes(module: Any) -> bool:
    if isinstance(module, norm.LayerNorm):
        return bool(module.mode == "graph")
    if isinstance(module, norm.InstanceNorm):
        return not module.track_running_stats
    others = norm.GraphNorm, norm.GraphSizeNorm, norm.MeanSubtractionNorm, norm.PairNorm
    return isinstance(module, others)


def _hops_of(layer: Any) -> int:
    """A GCN divides by its neighbours' degrees, and only a second hop has their edges."""
    return 2 if any(isinstance(m, GCNConv) and m.normalize for m in _modules(layer)) else 1


def _modules(layer: Any) -> list[Any]:
    return list(layer.modules()) if isinstance(layer, torch.nn.Module) else []
