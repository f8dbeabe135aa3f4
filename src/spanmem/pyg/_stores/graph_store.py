"""PyG's graph store, over distributed graphs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch_geometric.data as pyg

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.config import whole_number
from spanmem.context import Context, resolve_joined
from spanmem.graph.graph import Graph
from spanmem.graph.hetero import HeteroGraph
from spanmem.memory.owner import MemoryOwner
from spanmem.pyg._conversion.edge_layouts import EdgePair, edges_by_id, gather_edges, to_coo
from spanmem.pyg._conversion.graph_types import GraphType, endpoint_types, num_nodes_for
from spanmem.torch._interop.device import device_of

_EdgeKey = tuple[GraphType, pyg.EdgeLayout]


@dataclass(eq=False)
class StoredEdges:
    """The edges of one type in a `GraphStore`. Several layouts may share one of these."""

    graph: Graph
    is_owned: bool
    """Whether the store made the graph, and so must close it."""
    has_stated_size: bool
    """If not, the graph's counts of nodes were guessed from its edges."""
    is_sorted: bool = False


class GraphStore(pyg.GraphStore, MemoryOwner):  # type: ignore[misc]
    """PyG's graph store, in which each edge index is a `Graph`.

    The graphs are made with ``layout`` and ``location``. All ranks put, get and remove together.
    Each puts its own edges, whose ids run on in rank order, and gets all of them, on the host. A
    homogeneous graph's edge type is None. ``replicated`` is that of `Graph.from_edges`.
    """

    def __init__(
        self,
        layout: str = "auto",
        location: str = "auto",
        ctx: Context | None = None,
        *,
        replicated: bool | None = None,
    ) -> None:
        super().__init__()
        self.ctx = resolve_joined(ctx)
        """Internal: the context of the ranks that share the store."""
        self.borrowed_graph: Graph | HeteroGraph | None = None
        """Internal: the graph that was given to `from_graph`."""
        self._options: dict[str, Any] = {"layout": layout, "location": location, "ctx": self.ctx}
        self._replicated = replicated
        self._entries: dict[_EdgeKey, StoredEdges] = {}
        self._is_closed = False

    @classmethod
    def from_graph(cls, graph: Graph | HeteroGraph) -> Self:
        """Return a store that borrows a graph, whose attributes go into batches too.

        No other rank takes part.
        """
        if not isinstance(graph, Graph | HeteroGraph):
            raise TypeError(f"from_graph needs a Graph or a HeteroGraph, not {graph!r:.80}")
        graph.check_open()
        if isinstance(graph, Graph) and graph.is_bipartite:
            raise ValueError("a bipartite Graph needs its types; put it in a HeteroGraph")
        store = cls(ctx=graph.ctx)
        store.borrow(graph)
        return store

    def borrow(self, graph: Graph | HeteroGraph) -> None:
        """Internal: fill an empty store with a graph that it will not close."""
        graphs: dict[GraphType, Graph]
        if isinstance(graph, Graph):
            graphs = {None: graph}
        else:
            graphs = {edge_type: graph[edge_type] for edge_type in graph}
        self.borrowed_graph = graph
        for edge_type, edges in graphs.items():
            entry = StoredEdges(edges, is_owned=False, has_stated_size=True)
            self._entries[edge_type, pyg.EdgeLayout.COO] = entry

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        key = _key_of(edge_attr)
        edge_type, layout = key
        (src, dst), needed_size, stated_size = check_consistent(
            self.ctx,
            lambda: self._check_put(edge_index, edge_attr),
            lambda _: f"edge type {edge_type} as {layout.name} of size {edge_attr.size}",
        )
        needed_by_rank = all_gather(needed_size, self.ctx)
        guessed_size = [max(counts) for counts in zip(*needed_by_rank, strict=True)]
        num_nodes = num_nodes_for(edge_type, stated_size or guessed_size)
        graph = Graph.from_edges(src, dst, num_nodes, replicated=self._replicated, **self._options)
        self._drop(key)
        self._entries[key] = StoredEdges(
            graph,
            is_owned=True,
            has_stated_size=stated_size is not None,
            is_sorted=edge_attr.is_sorted and self.ctx.size == 1,
        )
        return True

    def _check_put(
        self, given: Any, attr: pyg.EdgeAttr
    ) -> tuple[EdgePair, list[int], list[int] | None]:
        """Return this rank's edges in COO, the size that they need, and any that is stated."""
        self.check_open()
        edge_type, size = attr.edge_type, attr.size
        is_triple = isinstance(edge_type, tuple) and list(map(type, edge_type)) == [str] * 3
        if edge_type is not None and not is_triple:
            raise TypeError(
                f"an edge type is None or like ('user', 'buys', 'item'), not {edge_type!r}"
            )
        if any((other is None) != (edge_type is None) for other, _ in self._entries):
            raise ValueError("a GraphStore cannot have both edge type None and named ones")
        if size is not None:
            if not isinstance(size, tuple | list) or len(size) != 2:
                raise TypeError(f"size is the numbers of sources and targets, not {size!r}")
            size = [whole_number("a count in size", count, 0) for count in size]
        (src, dst), needed_size = to_coo(given, pyg.EdgeLayout(attr.layout))
        if not src.device == dst.device == device_of(self.ctx):
            src, dst = src.cpu(), dst.cpu()
        return (src, dst), needed_size, size

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> EdgePair | None:
        self.check_open()
        edge_type, layout = _key_of(edge_attr)
        entry = self._entries.get((edge_type, layout))
        return None if entry is None else gather_edges(entry.graph, layout)

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        return self._drop(_key_of(edge_attr))

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        """Return each edge type in each of its layouts, with its size. No other rank takes part."""
        return [
            pyg.EdgeAttr(
                edge_type,
                layout,
                is_sorted=entry.is_sorted and layout is pyg.EdgeLayout.COO,
                size=(entry.graph.num_sources, entry.graph.num_targets),
            )
            for (edge_type, layout), entry in self._entries.items()
        ]

    def coo(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """Return all ranks' edges as PyG does, on the host. All ranks call this together.

        With ``store`` the layout is listed from then on, and takes no more memory.
        """
        result = super().coo(edge_types)
        if store:
            self._list_layout(pyg.EdgeLayout.COO, edge_types)
        return result

    def csr(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """Return the edges as `coo` does, but with the sources as pointers."""
        result = super().csr(edge_types)
        if store:
            self._list_layout(pyg.EdgeLayout.CSR, edge_types)
        return result

    def csc(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """Return the edges as `coo` does, but with the targets as pointers."""
        result = super().csc(edge_types)
        if store:
            self._list_layout(pyg.EdgeLayout.CSC, edge_types)
        return result

    def _list_layout(self, layout: pyg.EdgeLayout, edge_types: list[Any] | None) -> None:
        """Let each type's graph serve this layout too. PyG would have each rank put all edges."""
        for edge_type, entry in self.edges_by_type().items():
            if edge_type is None or edge_types is None or edge_type in edge_types:
                self._entries.setdefault((edge_type, layout), entry)

    def edges_by_type(self) -> dict[GraphType, StoredEdges]:
        """Internal: return each type's edges, from the layout that was put first."""
        found: dict[GraphType, StoredEdges] = {}
        for (edge_type, _), entry in self._entries.items():
            found.setdefault(edge_type, entry)
        return found

    def grow_to(self, num_nodes: Mapping[GraphType, int]) -> None:
        """Internal: rebuild the graphs whose sizes were guessed too low. All ranks call this."""
        for edge_type, entry in self.edges_by_type().items():
            old = entry.graph
            size = [num_nodes[node_type] for node_type in endpoint_types(edge_type)]
            if entry.has_stated_size or size == [old.num_sources, old.num_targets]:
                continue
            with edges_by_id(old) as edges:
                own = edges.local_range
                src, dst = edges.gather(torch.arange(own.start, own.stop)).T
            entry.graph = Graph.from_edges(
                src, dst, num_nodes_for(edge_type, size), replicated=False, **self._options
            )
            self._close_graph(old)

    def _drop(self, key: _EdgeKey) -> bool:
        """Remove a layout, close its graph if nothing else needs it, and tell if there was one."""
        entry = self._entries.pop(key, None)
        if entry and entry.is_owned and entry not in self._entries.values():
            self._close_graph(entry.graph)
        return entry is not None

    def _close_graph(self, graph: Graph) -> None:
        # A batch that is being prefetched may be sampling from it.
        self.ctx.process_group.prefetch.wait()
        graph.close()

    def check_open(self) -> None:
        """Internal: raise if the store is closed."""
        if self._is_closed:
            raise ValueError("this GraphStore is closed")

    def close(self) -> None:
        """Free this rank's part of what the store made, but nothing that it borrowed."""
        self._is_closed = True
        self.borrowed_graph = None
        for key in list(self._entries):
            self._drop(key)


def _key_of(attr: pyg.EdgeAttr) -> _EdgeKey:
    return attr.edge_type, pyg.EdgeLayout(attr.layout)
