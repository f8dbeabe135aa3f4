"""WholeGraph's communicator, over a context that is split off from the job's."""

import warnings
import weakref

from spanmem.collectives.values import all_gather, barrier
from spanmem.comm import hosts
from spanmem.compat.wholegraph._runtime.choices import check_memory, one_of
from spanmem.context import Context
from spanmem.store.placement.sharded import MAPPED_LAYOUTS
from spanmem.store.tensor import DistTensor


class WholeMemoryCommunicator:
    """Some ranks that share tensors. The ``get_``, ``create_`` and ``split_`` functions give it."""

    def __init__(self, _ctx: Context) -> None:
        self._ctx = _ctx
        self._is_on_one_host = len(set(all_gather(hosts.host_id(), _ctx))) == 1
        self.tensors = weakref.WeakSet[DistTensor]()
        """Internal: the tensors that `destroy` closes."""

    @property
    def is_destroyed(self) -> bool:
        """Internal: whether `destroy` has been called."""
        return self._ctx.is_closed

    @property
    def ctx(self) -> Context:
        """Internal: the context of its ranks. This raises once it is destroyed."""
        if self.is_destroyed:
            raise ValueError("this communicator is destroyed")
        return self._ctx

    def get_rank(self) -> int:
        """Return this rank's number among the communicator's own."""
        return self.ctx.rank

    def get_size(self) -> int:
        """Return how many ranks it has."""
        return self.ctx.size

    def get_clique_info(self) -> tuple[bool, int, int, int, int, int]:
        """Return what WholeGraph does for a GPU outside any NVLink domain of several hosts."""
        return False, -1, -1, 0, -1, 0

    def barrier(self) -> None:
        """Wait for all its ranks, and for what the current stream writes through views."""
        barrier(self.ctx)

    def support_type_location(self, memory_type: str, memory_location: str) -> bool:
        """Return True, except for "continuous" and "chunked" if its ranks are on several hosts."""
        check_memory(memory_type, memory_location)
        return self._is_on_one_host or memory_type not in MAPPED_LAYOUTS

    def destroy(self) -> None:
        """Free it, and this rank's part of its tensors and embeddings. This waits for no rank."""
        for tensor in list(self.tensors):
            tensor.close()
        self._ctx.close()

    @property
    def distributed_backend(self) -> str:
        """The backend, which is always "nccl". Setting "nvshmem" warns, and changes nothing."""
        return "nccl"

    @distributed_backend.setter
    def distributed_backend(self, value: str) -> None:
        check_backend(value)


def context_of(comm: object) -> Context:
    """Return the context of an argument that must be a live communicator."""
    if not isinstance(comm, WholeMemoryCommunicator):
        raise TypeError(f"give a communicator, such as get_global_communicator(), not {comm!r}")
    return comm.ctx


def destroy_communicator(wm_comm: WholeMemoryCommunicator | None) -> None:
    """Call `WholeMemoryCommunicator.destroy`, unless the communicator is None."""
    if wm_comm is not None:
        wm_comm.destroy()


def comm_set_distributed_backend(
    wm_comm: WholeMemoryCommunicator, distributed_backend: str
) -> None:
    """Set `WholeMemoryCommunicator.distributed_backend`."""
    wm_comm.distributed_backend = distributed_backend


def check_backend(name: str) -> None:
    if one_of("the distributed backend", name, ("nccl", "nvshmem")) == "nvshmem":
        warnings.warn("spanmem has no NVSHMEM backend, so it uses NCCL", stacklevel=3)
