from spanmem.compat.wholegraph.graph_ops import add_csr_self_loop, append_unique

__all__ = ["add_csr_self_loop", "append_unique"]
