"""Checks the arguments of a loader that say how to sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from numbers import Real
from typing import Any, Self

from torch_geometric.sampler import NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from spanmem.config import whole_number
from spanmem.pyg._conversion.graph_types import GraphType
from spanmem.pyg._conversion.tensors import as_tensor, as_times
from spanmem.pyg._data.graph_data import AttributesByType, GraphData
from spanmem.store.tensor import DistTensor

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_STRICTNESS = {"monotonically_decreasing": False, "strictly_decreasing": True}
"""Whether each of cuGraph-PyG's comparisons that look back in time is strict."""


@dataclass(frozen=True)
class SamplerOptions:
    """A loader's arguments of these names, not yet checked."""

    num_neighbors: Any
    replace: bool = False
    subgraph_type: Any = "directional"
    disjoint: bool = False
    temporal_strategy: str = "uniform"
    time_attr: str | None = None
    weight_attr: str | None = None
    directed: bool = True
    strict_time: bool = False
    time_window: float | None = None
    temporal_comparison: str | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick them out of all of a loader's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    @property
    def is_disjoint(self) -> bool:
        """Whether each seed gets a subgraph of its own, as it always does in temporal sampling."""
        return bool(self.disjoint) or self.time_attr is not None


@dataclass(frozen=True)
class PygSamplerSettings:
    """What programs read from a loader's ``node_sampler`` or ``link_sampler``, in PyG's types."""

    num_neighbors: NumNeighbors
    replace: bool
    subgraph_type: SubgraphType
    disjoint: bool
    temporal_strategy: str


def pyg_sampler_settings(options: SamplerOptions) -> PygSamplerSettings:
    """Return the settings to show for options that have been checked."""
    fanouts = options.num_neighbors
    if not isinstance(fanouts, NumNeighbors):
        fanouts = NumNeighbors(fanouts if isinstance(fanouts, dict) else list(fanouts))
    return PygSamplerSettings(
        num_neighbors=fanouts,
        replace=bool(options.replace),
        subgraph_type=SubgraphType(_subgraph_type(options)),
        disjoint=options.is_disjoint,
        temporal_strategy=options.temporal_strategy,
    )


@dataclass(frozen=True)
class ResolvedSamplerOptions:
    """A loader's `SamplerOptions`, once they have been checked against its data.

    Weights and times are there for each type that has them.
    """

    fanouts: Any
    subgraph_type: str
    weights: dict[GraphType, Any]
    node_times: dict[GraphType, Any]
    edge_times: dict[GraphType, Any]
    strict_time: bool

    def __str__(self) -> str:
        """Say what the ranks must agree on."""
        return f"{self.subgraph_type} subgraphs of {self.fanouts} neighbours"


def resolve_options(data: GraphData, options: SamplerOptions) -> ResolvedSamplerOptions:
    """Check the options, and find the weights and times that they name."""
    weights = _values_named(data.edge_attrs, options.weight_attr, as_tensor)
    node_times = _values_named(data.node_attrs, options.time_attr, as_times)
    edge_times = _values_named(data.edge_attrs, options.time_attr, as_times)
    # Weights and times that a graph was built with serve under any name.
    adjacencies = [graph.adjacency for graph in data.graphs.values()]
    has_weights = weights or any(each.weights is not None for each in adjacencies)
    has_times = node_times or edge_times or any(each.times is not None for each in adjacencies)
    if options.weight_attr is not None and not has_weights:
        raise _no_such_attribute(data, "weight_attr", options.weight_attr, may_be_of_nodes=False)
    if options.time_attr is not None and not has_times:
        raise _no_such_attribute(data, "time_attr", options.time_attr, may_be_of_nodes=True)
    if node_times and edge_times:
        raise ValueError(f"both nodes and edges have a {options.time_attr!r}; rename one")

    fanouts = _fanouts(data, options.num_neighbors)
    if not data.graphs:
        _check_without_sampler(options, fanouts)
    return ResolvedSamplerOptions(
        fanouts=fanouts,
        strict_time=_is_strict(options, fanouts),
        subgraph_type=_subgraph_type(options),
        weights=weights,
        node_times=node_times,
        edge_times=edge_times,
    )


def _check_without_sampler(options: SamplerOptions, fanouts: Any) -> None:
    """Check what the sampler would, for a graph that has no edge types and so no sampler."""
    if not isinstance(fanouts, list | tuple) and getattr(fanouts, "ndim", None) != 1:
        raise TypeError(
            f"num_neighbors must be a list with a number for each hop, not {fanouts!r:.80}"
        )
    if hasattr(fanouts, "tolist"):
        fanouts = fanouts.tolist()
    for fanout in fanouts:
        whole_number("a fanout", fanout, -1)
    strategy, window = options.temporal_strategy, options.time_window
    if strategy not in ("uniform", "last"):
        raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {strategy!r}")
    if window is not None and not (isinstance(window, Real) and window >= 0):
        raise ValueError(f"time_window must be a number from 0 up, not {window!r:.80}")


def _is_strict(options: SamplerOptions, fanouts: Any) -> bool:
    """Read ``strict_time``, or cuGraph-PyG's ``temporal_comparison`` where it means the same."""
    comparison = options.temporal_comparison
    needs_times = options.strict_time or options.time_window is not None or comparison is not None
    if needs_times and options.time_attr is None:
        raise ValueError("strict_time, time_window and temporal_comparison need time_attr")
    if comparison is None:
        return bool(options.strict_time)
    if not isinstance(comparison, str) or comparison not in _STRICTNESS:
        raise ValueError(
            f"temporal_comparison must be one of {tuple(_STRICTNESS)}, not {comparison!r}: the "
            "loader only looks back in time. For the latest edges, give temporal_strategy='last'"
        )
    strict = _STRICTNESS[comparison]
    if options.strict_time and not strict:
        raise ValueError(f"strict_time contradicts temporal_comparison={comparison!r}; give one")
    fanout_lists = fanouts.values() if isinstance(fanouts, dict) else [fanouts]
    if any(len(hops) > 1 for hops in fanout_lists):
        raise ValueError(
            "from the second hop, cuGraph-PyG's temporal_comparison compares an edge with the one "
            "that led to it, but this loader compares every edge with its seed, as PyG does. If "
            f"that is what you want, give strict_time={strict} in its place"
        )
    return strict


def _values_named(
    attributes: AttributesByType, name: str | None, convert: Callable[[Any, str], Any]
) -> dict[GraphType, Any]:
    """Return the attribute of this name for each type that has it, as some kind of tensor."""
    found = {}
    for kind, group in attributes.items():
        if name in group:
            values = group[name].values
            found[kind] = values if isinstance(values, DistTensor) else convert(values, repr(name))
    return found


def _no_such_attribute(
    data: GraphData, argument: str, name: str, *, may_be_of_nodes: bool
) -> KeyError:
    groups = list(data.edge_attrs.values())
    if may_be_of_nodes:
        groups += data.node_attrs.values()
    known = ", ".join(sorted({each for group in groups for each in group})) or "none"
    owners = "nodes and edges" if may_be_of_nodes else "edges"
    error = KeyError(f"{argument} is {name!r}, but the attributes of the {owners} are {known}")
    if name in data.node_attrs.get(None, ()):
        error.add_note("It is taken to be of the nodes. Put 'edge' in its name if it is not.")
    return error


def _subgraph_type(options: SamplerOptions) -> str:
    given = options.subgraph_type
    name = given.value if isinstance(given, Enum) else given
    if name not in _SUBGRAPH_TYPES:
        raise ValueError(f"subgraph_type must be one of {_SUBGRAPH_TYPES}, not {name!r}")
    if not options.directed:
        name = "induced"
    if name == "induced" and options.is_disjoint:
        raise ValueError("an induced subgraph cannot be disjoint or temporal; choose another type")
    return str(name)


def _fanouts(data: GraphData, given: Any) -> Any:
    """Return ``num_neighbors`` as the graph's sampler takes it. A dict then has every edge type."""
    default = None
    if isinstance(given, NumNeighbors):
        given, default = given.values, given.default
    if not isinstance(given, dict):
        return given
    if not given and not data.graphs:
        return default or []
    if not data.is_hetero:
        raise TypeError("num_neighbors is a dict, but the graph has no edge types; give a list")
    named = NumNeighbors(given).get_values()
    fanouts = {}
    for edge_type in (*named, *data.graphs):
        if edge_type not in data.graphs:
            known = ", ".join(map(str, data.graphs))
            raise KeyError(f"num_neighbors has edge type {edge_type}, but the graph has {known}")
        if edge_type not in named and default is None:
            raise ValueError(
                f"num_neighbors lacks edge type {edge_type}; give it zeros to leave it out"
            )
        fanouts[edge_type] = named.get(edge_type, default)
    return fanouts
