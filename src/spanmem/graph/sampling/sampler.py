from collections.abc import Mapping

from spanmem.context import Context
from spanmem.graph.adjacency import Adjacency, EdgeType


class Sampler:
    def __init__(
        self,
        ctx: Context,
        relations: Adjacency | Mapping[EdgeType, Adjacency],
        num_nodes: Mapping[str, int] | None = None,
    ) -> None:
        pass

    def close(self) -> None:
        pass
