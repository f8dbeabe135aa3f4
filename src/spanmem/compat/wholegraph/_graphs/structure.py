"""WholeGraph's graph: tensors in CSR form, and attributes by name."""

from collections.abc import Sequence

import torch

from spanmem.compat.wholegraph._graphs import sampling
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, tensor_of


class GraphStructure:
    """Borrows its tensors. A rank samples alone if they are all continuous or chunked, and
    otherwise all ranks do so together. A fanout of 0 or less takes all neighbours.
    """

    def __init__(self) -> None:
        self.node_count = self.edge_count = 0
        self.csr_row_ptr: WholeMemoryTensor | None = None
        self.csr_col_ind: WholeMemoryTensor | None = None
        self.node_attributes: dict[str, WholeMemoryTensor] = {}
        self.edge_attributes: dict[str, WholeMemoryTensor] = {}

    def set_csr_graph(self, csr_row_ptr: WholeMemoryTensor, csr_col_ind: WholeMemoryTensor) -> None:
        """Node v's neighbours are ``csr_col_ind`` from ``csr_row_ptr[v]`` to the next, in int64."""
        graph = sampling.graph_of(csr_row_ptr, csr_col_ind)
        self.node_count, self.edge_count = graph.num_targets, graph.num_edges
        self.csr_row_ptr, self.csr_col_ind = csr_row_ptr, csr_col_ind

    def set_node_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        """Borrows a tensor with a row for each node of `set_csr_graph`, under a new name."""
        _add(self.node_attributes, attr_name, attr_tensor, self.node_count, "nodes")

    def set_edge_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        """Like `set_node_attribute`, with a row for each edge. It can serve as weights."""
        _add(self.edge_attributes, attr_name, attr_tensor, self.edge_count, "edges")

    def unweighted_sample_without_replacement_one_hop(
        self,
        center_nodes_tensor: torch.Tensor,
        max_sample_count: int,
        *,
        random_seed: int | None = None,
        need_center_local_output: bool = False,
        need_edge_output: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """Offsets and neighbours; then, if asked, each edge's centre's place, and its id."""
        asked = center_nodes_tensor, max_sample_count, random_seed
        wanted = need_center_local_output, need_edge_output
        return sampling.one_hop(*self._csr(), None, *asked, *wanted)

    def weighted_sample_without_replacement_one_hop(
        self,
        weight_name: str,
        center_nodes_tensor: torch.Tensor,
        max_sample_count: int,
        *,
        random_seed: int | None = None,
        need_center_local_output: bool = False,
        need_edge_output: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """Like the unweighted one, in proportion to an edge attribute. Weight 0 is never drawn."""
        asked = center_nodes_tensor, max_sample_count, random_seed
        wanted = need_center_local_output, need_edge_output
        return sampling.one_hop(*self._csr(), self._weights(weight_name), *asked, *wanted)

    def multilayer_sample_without_replacement(
        self, node_ids: torch.Tensor, max_neighbors: Sequence[int], weight_name: str | None = None
    ) -> sampling.Layers:
        """Lists of the layers' nodes, edges, offsets and columns, the outermost first.

        The nodes end with ``node_ids``, whose fanout is the first. Edges are two rows of places:
        each neighbour's in its layer's nodes, and each centre's in the next.
        """
        weights = None if weight_name is None else self._weights(weight_name)
        return sampling.layers(*self._csr(), weights, node_ids, max_neighbors)

    def _csr(self) -> tuple[WholeMemoryTensor, WholeMemoryTensor]:
        if self.csr_row_ptr is None or self.csr_col_ind is None:
            raise ValueError("this GraphStructure has no edges; call set_csr_graph() first")
        return self.csr_row_ptr, self.csr_col_ind

    def _weights(self, name: str) -> WholeMemoryTensor:
        if name not in self.edge_attributes:
            known = ", ".join(self.edge_attributes) or "none"
            raise KeyError(f"the edges have no attribute {name!r}; they have {known}")
        return self.edge_attributes[name]


def _add(known: dict[str, WholeMemoryTensor], name: str, given: object, rows: int, of: str) -> None:
    tensor = tensor_of(given)
    if name in known:
        raise ValueError(f"the {of} have an attribute {name!r} already; choose another name")
    if tensor.shape[0] != rows:
        raise ValueError(
            f"attribute {name!r} has {tensor.shape[0]:,} rows, but there are {rows:,} {of}; give a "
            "row for each, after set_csr_graph()"
        )
    known[name] = tensor
