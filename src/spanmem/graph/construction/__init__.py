"""Builds a graph's CSR tensors from the edges that each rank was given.

Start with `builder`. `from_arrays` or `from_datasets` first reads each rank's edges into spillable
`local_edges`, and may `renumber` their nodes. The builder then has them put in order by `sort`, and
fills tensors that are cut as `partition` says.

`from_csr` borrows a caller's tensors instead, and `edge_values` adds weights or times to a graph.
"""
