"""The arguments of a loader that say how to draw, and their checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from numbers import Real
from typing import Any, Self

from torch_geometric.sampler import NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from spanmem.config import whole_number
from spanmem.pyg._conversion.tensors import as_tensor, as_times
from spanmem.pyg._data.graph_data import Attributes, GraphData, GraphType
from spanmem.store.tensor import DistTensor

_SUBGRAPH_TYPES = ("directional", "bidirectional", "induced")
_STRICTNESS = {"monotonically_decreasing": False, "strictly_decreasing": True}
"""Whether each of cuGraph-PyG's comparisons that look back in time is strict."""


@dataclass(frozen=True)
class SamplerOptions:
    """The arguments of these names, unchecked."""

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
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick them out of all of a loader's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    @property
    def keeps_seeds_apart(self) -> bool:
        return bool(self.disjoint) or self.time_attr is not None


@dataclass(frozen=True)
class PygSamplerSettings:
    """What programs read from a loader's ``node_sampler`` or ``link_sampler``, in PyG's types."""

    num_neighbors: NumNeighbors
    replace: bool
    subgraph_type: SubgraphType
    disjoint: bool
    temporal_strategy: str


def sampler_settings(wishes: SamplerOptions) -> PygSamplerSettings:
    """Return them for wishes that have been checked."""
    fanouts = wishes.num_neighbors
    if not isinstance(fanouts, NumNeighbors):
        fanouts = NumNeighbors(fanouts if isinstance(fanouts, dict) else list(fanouts))
    return PygSamplerSettings(
        num_neighbors=fanouts,
        replace=bool(wishes.replace),
        subgraph_type=SubgraphType(_subgraph_type(wishes)),
        disjoint=wishes.keeps_seeds_apart,
        temporal_strategy=wishes.temporal_strategy,
    )


@dataclass(frozen=True)
class ResolvedSamplerOptions:
    """``type`` is the subgraphs'. Weights and times are there for each kind that has them."""

    fanouts: Any
    type: str
    weights: dict[GraphType, Any]
    node_times: dict[GraphType, Any]
    edge_times: dict[GraphType, Any]
    strict_time: bool

    def __str__(self) -> str:
        """What the ranks must agree on."""
        return f"{self.type} subgraphs of {self.fanouts} neighbours"


def checked(contents: GraphData, wishes: SamplerOptions) -> ResolvedSamplerOptions:
    weights = _named(contents.edge_attrs, wishes.weight_attr, as_tensor)
    node_times = _named(contents.node_attrs, wishes.time_attr, as_times)
    edge_times = _named(contents.edge_attrs, wishes.time_attr, as_times)
    _check_found(contents, "weight_attr", wishes.weight_attr, bool(weights))
    _check_found(contents, "time_attr", wishes.time_attr, bool(node_times or edge_times))
    if node_times and edge_times:
        raise ValueError(f"both nodes and edges have a {wishes.time_attr!r}; rename one")
    fanouts = _fanouts(contents, wishes.num_neighbors)
    if not contents.graphs:
        _check_without_sampler(wishes, fanouts)
    strict_time = _is_strict(wishes, fanouts)
    return ResolvedSamplerOptions(
        fanouts, _subgraph_type(wishes), weights, node_times, edge_times, strict_time
    )


def _check_without_sampler(wishes: SamplerOptions, fanouts: Any) -> None:
    """Check what the sampler would, for a graph that has no edge types and so no sampler."""
    if not isinstance(fanouts, list | tuple) and getattr(fanouts, "ndim", None) != 1:
        raise TypeError(
            f"num_neighbors must be a list with a number for each hop, not {fanouts!r:.80}"
        )
    for fanout in fanouts.tolist() if hasattr(fanouts, "tolist") else fanouts:
        whole_number("a fanout", fanout, -1)
    strategy, window = wishes.temporal_strategy, wishes.time_window
    if strategy not in ("uniform", "last"):
        raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {strategy!r}")
    if window is not None and not (isinstance(window, Real) and window >= 0):
        raise ValueError(f"time_window must be a number from 0 up, not {window!r:.80}")


def _is_strict(wishes: SamplerOptions, fanouts: Any) -> bool:
    """Read ``strict_time``, or cuGraph-PyG's ``temporal_comparison`` where it means the same."""
    comparison = wishes.temporal_comparison
    if wishes.time_attr is None and (
        wishes.strict_time or wishes.time_window is not None or comparison is not None
    ):
        raise ValueError("strict_time, time_window and temporal_comparison need time_attr")
    if comparison is None:
        return bool(wishes.strict_time)
    if not isinstance(comparison, str) or comparison not in _STRICTNESS:
        raise ValueError(
            f"temporal_comparison must be one of {tuple(_STRICTNESS)}, not {comparison!r}: the "
            "loader only looks back in time. For the latest edges, give temporal_strategy='last'"
        )
    strict = _STRICTNESS[comparison]
    if wishes.strict_time and not strict:
        raise ValueError(f"strict_time contradicts temporal_comparison={comparison!r}; give one")
    by_type = fanouts.values() if isinstance(fanouts, dict) else [fanouts]
    if any(len(hops) > 1 for hops in by_type):
        raise ValueError(
            "from the second hop, cuGraph-PyG's temporal_comparison compares an edge with the one "
            "that led to it, but this loader compares every edge with its seed, as PyG does. If "
            f"that is what you want, give strict_time={strict} in its place"
        )
    return strict


def _named(
    attributes: Attributes, name: str | None, read: Callable[[Any, str], Any]
) -> dict[GraphType, Any]:
    found = {kind: group[name].values for kind, group in attributes.items() if name in group}
    return {
        kind: values if isinstance(values, DistTensor) else read(values, repr(name))
        for kind, values in found.items()
    }


def _check_found(contents: GraphData, argument: str, name: str | None, found: bool) -> None:
    """Weights and times that a graph was built with serve under any name."""
    role, of_nodes = ("times", True) if argument == "time_attr" else ("weights", False)
    built_in = (getattr(graph.adjacency, role) is not None for graph in contents.graphs.values())
    if name is not None and not found and not any(built_in):
        groups = [
            *(contents.node_attrs.values() if of_nodes else ()),
            *contents.edge_attrs.values(),
        ]
        known = ", ".join(sorted({each for group in groups for each in group})) or "none"
        owners = "nodes and edges" if of_nodes else "edges"
        error = KeyError(f"{argument} is {name!r}, but the attributes of the {owners} are {known}")
        if name in contents.node_attrs.get(None, ()):
            error.add_note("It is taken to be of the nodes. Put 'edge' in its name if it is not.")
        raise error


def _subgraph_type(wishes: SamplerOptions) -> str:
    given = wishes.subgraph_type
    name = given.value if isinstance(given, Enum) else given
    if name not in _SUBGRAPH_TYPES:
        raise ValueError(f"subgraph_type must be one of {_SUBGRAPH_TYPES}, not {name!r}")
    name = name if wishes.directed else "induced"
    if name == "induced" and wishes.keeps_seeds_apart:
        raise ValueError("an induced subgraph cannot be disjoint or temporal; choose another type")
    return str(name)


def _fanouts(contents: GraphData, given: Any) -> Any:
    default = None
    if isinstance(given, NumNeighbors):
        given, default = given.values, given.default
    if not isinstance(given, dict):
        return given
    if not given and not contents.graphs:
        return default or []
    if not contents.hetero:
        raise TypeError("num_neighbors is a dict, but the graph has no edge types; give a list")
    named, fanouts = NumNeighbors(given).get_values(), {}
    for kind in (*named, *contents.graphs):
        if kind not in contents.graphs:
            known = ", ".join(map(str, contents.graphs))
            raise KeyError(f"num_neighbors has edge type {kind}, but the graph has {known}")
        if kind not in named and default is None:
            raise ValueError(f"num_neighbors lacks edge type {kind}; give it zeros to leave it out")
        fanouts[kind] = named.get(kind, default)
    return fanouts
