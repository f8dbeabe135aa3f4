"""What both kinds of graph share: sampling, and closing what they made."""

from spanmem.context import Context
from spanmem.graph.sampling.links import LinkSampling
from spanmem.graph.sampling.methods import Sampling
from spanmem.memory.owner import MemoryOwner


class GraphBase(Sampling, LinkSampling, MemoryOwner):
    ctx: Context
    """Internal: the context whose ranks hold the graph."""
    _owned: list[MemoryOwner]
    _closed = False

    def close(self) -> None:
        """Free this rank's part of what the graph made, but nothing that it borrowed."""
        self._closed = True
        self.sampler.close()
        while self._owned:
            self._owned.pop().close()

    def check_open(self) -> None:
        """Internal: raise if the graph is closed."""
        if self._closed:
            raise ValueError(f"this {type(self).__name__} is closed")
