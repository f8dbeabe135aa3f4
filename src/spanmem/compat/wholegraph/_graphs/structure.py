"""WholeGraph's graph: tensors in CSR form, and attributes by name."""

from collections.abc import Sequence

import torch

from spanmem.compat.wholegraph._graphs import sampling
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, checked_tensor


class GraphStructure:
    """A graph in CSR form, which borrows its tensors.

    A rank samples alone if they are all continuous or chunked, and otherwise all ranks do so
    together. A fanout of 0 or less takes all neighbours.
    """

    def __init__(self) -> None:
        self.node_count = 0
        self.edge_count = 0
        self.csr_row_ptr: WholeMemoryTensor | None = None
        self.csr_col_ind: WholeMemoryTensor | None = None
        self.node_attributes: dict[str, WholeMemoryTensor] = {}
        self.edge_attributes: dict[str, WholeMemoryTensor] = {}

    def set_csr_graph(self, csr_row_ptr: WholeMemoryTensor, csr_col_ind: WholeMemoryTensor) -> None:
        """Set the edges.

        Node v's neighbours are ``csr_col_ind`` from ``csr_row_ptr[v]`` to the next, in int64.
        """
        graph = sampling.graph_of(csr_row_ptr, csr_col_ind)
        self.node_count = graph.num_targets
        self.edge_count = graph.num_edges
        self.csr_row_ptr = csr_row_ptr
        self.csr_col_ind = csr_col_ind

    def set_node_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        """Borrow a tensor with a row for each node of `set_csr_graph`, under a new name."""
        _add_attribute(self.node_attributes, attr_name, attr_tensor, self.node_count, "nodes")

    def set_edge_attribute(self, attr_name: str, attr_tensor: WholeMemoryTensor) -> None:
        """Borrow a tensor with a row for each edge, under a new name. It can serve as weights."""
        _add_attribute(self.edge_attributes, attr_name, attr_tensor, self.edge_count, "edges")

    def unweighted_sample_without_replacement_one_hop(
        self,
        center_nodes_tensor: torch.Tensor,
        max_sample_count: int,
        *,
        random_seed: int | None = None,
        need_center_local_output: bool = False,
        need_edge_output: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """Return offsets and neighbours; then, if asked, each edge's centre's index and its id."""
        offsets, neighbours = self._csr()
        return sampling.sample_one_hop(
            offsets,
            neighbours,
            None,
            center_nodes_tensor,
            fanout=max_sample_count,
            random_seed=random_seed,
            with_centres=need_center_local_output,
            with_edge_ids=need_edge_output,
        )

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
        """Sample one hop in proportion to an edge attribute. Weight 0 is never drawn."""
        offsets, neighbours = self._csr()
        return sampling.sample_one_hop(
            offsets,
            neighbours,
            self._weights(weight_name),
            center_nodes_tensor,
            fanout=max_sample_count,
            random_seed=random_seed,
            with_centres=need_center_local_output,
            with_edge_ids=need_edge_output,
        )

    def multilayer_sample_without_replacement(
        self, node_ids: torch.Tensor, max_neighbors: Sequence[int], weight_name: str | None = None
    ) -> sampling.SampledLayers:
        """Return lists of the layers' nodes, edges, offsets and columns, the outermost first.

        The nodes end with ``node_ids``, whose fanout is the first. Edges are two rows of indices:
        each neighbour's in its layer's nodes, and each centre's in the next.
        """
        weights = None if weight_name is None else self._weights(weight_name)
        return sampling.sample_layers(*self._csr(), weights, node_ids, max_neighbors)

    def _csr(self) -> tuple[WholeMemoryTensor, WholeMemoryTensor]:
        if self.csr_row_ptr is None or self.csr_col_ind is None:
            raise ValueError("this GraphStructure has no edges; call set_csr_graph() first")
        return self.csr_row_ptr, self.csr_col_ind

    def _weights(self, name: str) -> WholeMemoryTensor:
        if name not in self.edge_attributes:
            known = ", ".join(self.edge_attributes) or "none"
            raise KeyError(f"the edges have no attribute {name!r}; they have {known}")
        return self.edge_attributes[name]


def _add_attribute(
    known: dict[str, WholeMemoryTensor], name: str, given: object, rows: int, items: str
) -> None:
    tensor = checked_tensor(given)
    if name in known:
        raise ValueError(f"the {items} have an attribute {name!r} already; choose another name")
    if tensor.shape[0] != rows:
        raise ValueError(
            f"attribute {name!r} has {tensor.shape[0]:,} rows, but there are {rows:,} {items}; "
            "give a row for each, after set_csr_graph()"
        )
    known[name] = tensor
