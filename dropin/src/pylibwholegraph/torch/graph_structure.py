from spanmem.compat.wholegraph import GraphStructure

__all__ = ["GraphStructure"]
