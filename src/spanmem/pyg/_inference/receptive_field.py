"""Finds how many hops a layer reads, from the modules that it runs."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch_geometric.nn as gnn
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from spanmem.pyg._torch_internals import BatchNormBase

_ALWAYS_NORMALISED = gnn.ARMAConv, gnn.LabelPropagation, gnn.MixHopConv, gnn.SGConv, gnn.SSGConv
_OPTIONALLY_NORMALISED = (
    gnn.APPNP,
    gnn.DNAConv,
    gnn.FAConv,
    gnn.GCN2Conv,
    gnn.GCNConv,
    gnn.LGConv,
    gnn.PDNConv,
    gnn.TAGConv,
)
_BEYOND_IN_EDGES = gnn.ChebConv, gnn.DirGNNConv, gnn.GPSConv, gnn.HypergraphConv, gnn.PANConv
_GRAPH_NORMS = gnn.GraphNorm, gnn.GraphSizeNorm, gnn.MeanSubtractionNorm, gnn.PairNorm


@dataclass(frozen=True)
class ReceptiveField:
    """A layer gives a node's row from the nodes within ``hops`` of it.

    With ``last_hop_for_degrees``, it counts the last hop's edges, but reads none of its features.
    """

    hops: int
    last_hop_for_degrees: bool = False


@contextlib.contextmanager
def traced_modules() -> Iterator[list[Module]]:
    """List the modules that this thread calls, even inside a plain function.

    Each is checked before it runs, so one that is refused caches nothing and updates no statistics.
    """
    modules: list[Module] = []
    thread = threading.get_ident()

    def record(module: Module, arguments: Any) -> None:
        if threading.get_ident() == thread:
            check_module(module)
            modules.append(module)

    with torch.compiler.set_stance("force_eager"), register_module_forward_pre_hook(record):
        yield modules


def receptive_field(modules: list[Module], hops: int | None) -> ReceptiveField:
    """Return the field of a layer that called ``modules``, and check the caller's ``hops``.

    The modules are taken to be side by side, as in a ``HeteroConv``, and not one after another.
    """
    deepest = max(modules, key=_propagations, default=None)
    propagations = max(_propagations(deepest), 1)
    # The degrees of the furthest nodes are in the edges of one more hop.
    by_degrees = [module for module in modules if _normalises_by_degrees(module)]
    needed = propagations + 1 if by_degrees else propagations
    if hops is None and propagations == 1:
        convs = [module for module in modules if isinstance(module, gnn.MessagePassing)]
        return ReceptiveField(needed, last_hop_for_degrees=bool(by_degrees) and len(convs) == 1)
    if hops is None or hops < needed:
        cause = deepest if propagations > 1 else by_degrees[0]
        raise ValueError(
            f"{type(cause).__name__} reads {needed} hops, so it needs hops={needed}; each batch "
            "then holds all the nodes within so many hops of its own"
        )
    return ReceptiveField(hops)


def check_module(module: Module) -> None:
    """Refuse a module that no number of hops would make agree with a full pass."""
    name = type(module).__name__
    if module.training:
        raise ValueError(f"{name} is in training mode; call eval() first")
    if getattr(module, "cached", False) is True:
        raise ValueError(f"{name} would reuse one batch's edges for all; make it with cached=False")
    if _normalises_over_nodes(module):
        raise ValueError(
            f"{name} normalises over all of a graph's nodes, which no batch has; use BatchNorm "
            "with running statistics, or LayerNorm with mode='node'"
        )
    reversed_flow = isinstance(module, gnn.MessagePassing) and module.flow == "target_to_source"
    if reversed_flow or isinstance(module, _BEYOND_IN_EDGES):
        raise ValueError(
            f"{name} reads a node's out-edges or the whole graph, but a batch has only in-edges; "
            "run it over the whole graph at once"
        )


def _normalises_over_nodes(module: Any) -> bool:
    if isinstance(module, gnn.LayerNorm):
        return bool(module.mode == "graph")
    if isinstance(module, gnn.InstanceNorm | BatchNormBase):
        return not module.track_running_stats
    return isinstance(module, _GRAPH_NORMS)


def _propagations(module: Any) -> int:
    """Return how many times one of PyG's multi-hop layers passes messages, and 1 for any other."""
    if isinstance(module, gnn.APPNP | gnn.SGConv | gnn.SSGConv | gnn.TAGConv):
        return int(module.K)
    if isinstance(module, gnn.ARMAConv | gnn.GatedGraphConv | gnn.LabelPropagation):
        return int(module.num_layers)
    if isinstance(module, gnn.MixHopConv):
        return int(max(module.powers))
    if isinstance(module, gnn.AntiSymmetricConv):
        return int(module.num_iters)
    return 1


def _normalises_by_degrees(module: Any) -> bool:
    """Say whether a module divides a message by the degree of its source, as a GCN does."""
    if isinstance(module, _OPTIONALLY_NORMALISED):
        return bool(module.normalize)
    if isinstance(module, gnn.EGConv):
        return "symnorm" in module.aggregators
    return isinstance(module, _ALWAYS_NORMALISED)
