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
from spanmem.pyg._conversion.edge_layouts import Pair, by_edge_id, expanded, in_layout
from spanmem.pyg._data.graph_data import GraphType, ends_of, num_nodes_for
from spanmem.torch._interop.device import device_of


@dataclass(eq=False)
class StoredEdges:
    """Unless ``sized``, the graph's counts of nodes were guessed from its edges."""

    graph: Graph
    owned: bool
    sized: bool
    is_sorted: bool = False


class GraphStore(pyg.GraphStore, MemoryOwner):  # type: ignore[misc]
    """Each edge index is a `Graph`, made with ``layout`` and ``location``.

    All ranks put, get and remove together. Each puts its own edges, whose ids run on in rank order,
    and gets all of them, on the host. A homogeneous graph's edge type is None. ``replicated`` is
    that of `Graph.from_edges`.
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
        self._ctx = resolve_joined(ctx)
        self._options: dict[str, Any] = {"layout": layout, "location": location, "ctx": self._ctx}
        self._replicated = replicated
        self._entries: dict[tuple[GraphType, pyg.EdgeLayout], StoredEdges] = {}
        self._origin: Graph | HeteroGraph | None = None
        self._closed = False

    @classmethod
    def from_graph(cls, graph: Graph | HeteroGraph) -> Self:
        """Borrows the graph, whose attributes go into batches too. No other rank takes part."""
        if not isinstance(graph, Graph | HeteroGraph):
            raise TypeError(f"from_graph needs a Graph or a HeteroGraph, not {graph!r:.80}")
        graph.check_open()
        if isinstance(graph, Graph) and graph.is_bipartite:
            raise ValueError("a bipartite Graph needs its types; put it in a HeteroGraph")
        store = cls(ctx=graph.ctx)
        store._origin = graph
        parts = [(None, graph)] if isinstance(graph, Graph) else [(k, graph[k]) for k in graph]
        for kind, part in parts:
            store._entries[kind, pyg.EdgeLayout.COO] = StoredEdges(part, owned=False, sized=True)
        return store

    def _put_edge_index(self, edge_index: Any, edge_attr: pyg.EdgeAttr) -> bool:
        ctx, (kind, layout) = self._ctx, _key(edge_attr)
        gist = f"edge type {kind} as {layout.name} of size {edge_attr.size}"
        pair, least, size = check_consistent(
            ctx, lambda: self._read(edge_index, edge_attr), lambda _: gist
        )
        most = [max(counts) for counts in zip(*all_gather(least, ctx), strict=True)]
        num_nodes = num_nodes_for(kind, size or most)
        graph = Graph.from_edges(*pair, num_nodes, replicated=self._replicated, **self._options)
        self._drop((kind, layout))
        is_sorted = edge_attr.is_sorted and ctx.size == 1
        self._entries[kind, layout] = StoredEdges(graph, True, size is not None, is_sorted)
        return True

    def _read(self, given: Any, attr: pyg.EdgeAttr) -> tuple[Pair, list[int], list[int] | None]:
        self._check_open()
        kind, size = attr.edge_type, attr.size
        if kind is not None and not (isinstance(kind, tuple) and [*map(type, kind)] == [str] * 3):
            raise TypeError(f"an edge type is None or like ('user', 'buys', 'item'), not {kind!r}")
        if any((other is None) != (kind is None) for other, _ in self._entries):
            raise ValueError("a GraphStore cannot have both edge type None and named ones")
        if size is not None:
            if not isinstance(size, tuple | list) or len(size) != 2:
                raise TypeError(f"size is the numbers of sources and targets, not {size!r}")
            size = [whole_number("a count in size", count, 0) for count in size]
        (src, dst), least = expanded(given, _key(attr)[1])
        here = device_of(self._ctx)
        return (
            (src, dst) if src.device == dst.device == here else (src.cpu(), dst.cpu()),
            least,
            size,
        )

    def _get_edge_index(self, edge_attr: pyg.EdgeAttr) -> Pair | None:
        self._check_open()
        key = _key(edge_attr)
        return in_layout(self._entries[key].graph, key[1]) if key in self._entries else None

    def _remove_edge_index(self, edge_attr: pyg.EdgeAttr) -> bool:
        return self._drop(_key(edge_attr))

    def get_all_edge_attrs(self) -> list[pyg.EdgeAttr]:
        """Each edge type in each of its layouts, with its size. No other rank takes part."""
        return [
            pyg.EdgeAttr(
                kind,
                layout,
                entry.is_sorted and layout is pyg.EdgeLayout.COO,
                (entry.graph.num_sources, entry.graph.num_targets),
            )
            for (kind, layout), entry in self._entries.items()
        ]

    def coo(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """PyG's, with all ranks' edges, on the host. All ranks call this together.

        With ``store`` the layout is listed from then on, and takes no more memory.
        """
        return self._offer(super().coo(edge_types), pyg.EdgeLayout.COO, edge_types, store)

    def csr(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """Like `coo`, with the sources as pointers."""
        return self._offer(super().csr(edge_types), pyg.EdgeLayout.CSR, edge_types, store)

    def csc(self, edge_types: list[Any] | None = None, store: bool = False) -> Any:
        """Like `coo`, with the targets as pointers."""
        return self._offer(super().csc(edge_types), pyg.EdgeLayout.CSC, edge_types, store)

    def _offer(self, result: Any, layout: Any, kinds: list[Any] | None, store: bool) -> Any:
        """One graph serves every layout. PyG would have each rank put all the edges again."""
        for kind, entry in self._relations().items() if store else ():
            if kind is None or kinds is None or kind in kinds:
                self._entries.setdefault((kind, layout), entry)
        return result

    def _relations(self) -> dict[GraphType, StoredEdges]:
        """Of each edge type, the layout that was put first."""
        found: dict[GraphType, StoredEdges] = {}
        for (kind, _), entry in self._entries.items():
            found.setdefault(kind, entry)
        return found

    def _widen(self, counts: Mapping[GraphType, int]) -> None:
        """Build again the graphs whose counts were guessed too low. All ranks call this."""
        for kind, entry in self._relations().items():
            old, size = entry.graph, [counts[end] for end in ends_of(kind)]
            if not entry.sized and size != [old.num_sources, old.num_targets]:
                with by_edge_id(old) as edges:
                    own = edges.local_range
                    src, dst = edges.gather(torch.arange(own.start, own.stop)).T
                entry.graph = Graph.from_edges(
                    src, dst, num_nodes_for(kind, size), replicated=False, **self._options
                )
                self._ctx.process_group.prefetch.wait()
                old.close()

    def _drop(self, key: tuple[GraphType, pyg.EdgeLayout]) -> bool:
        entry = self._entries.pop(key, None)
        if entry and entry.owned and entry not in self._entries.values():
            self._ctx.process_group.prefetch.wait()
            entry.graph.close()
        return entry is not None

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this GraphStore is closed")

    def close(self) -> None:
        """Free this rank's part of what the store made, but nothing that it borrowed."""
        self._closed, self._origin = True, None
        for key in list(self._entries):
            self._drop(key)


def _key(attr: pyg.EdgeAttr) -> tuple[GraphType, pyg.EdgeLayout]:
    return attr.edge_type, pyg.EdgeLayout(attr.layout)
