"""Communicators, each a context split off from the job's."""

import warnings
import weakref

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather, barrier
from spanmem.comm import hosts
from spanmem.compat.wholegraph._runtime.choices import check_place, one_of
from spanmem.compat.wholegraph._runtime.world import world
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.store.placement.sharded import MAPPED_LAYOUTS
from spanmem.store.tensor import DistTensor


class WholeMemoryCommunicator:
    """Some ranks that share tensors. The ``get_``, ``create_`` and ``split_`` functions give it."""

    def __init__(self, _ctx: Context) -> None:
        self._context = _ctx
        self._on_one_host = len(set(all_gather(hosts.host_id(), _ctx))) == 1
        self._tensors = weakref.WeakSet[DistTensor]()
        world().communicators.add(self)

    def get_rank(self) -> int:
        """This rank's number among the communicator's own."""
        return self._ctx.rank

    def get_size(self) -> int:
        """How many ranks it has."""
        return self._ctx.size

    def get_clique_info(self) -> tuple[bool, int, int, int, int, int]:
        """Always that of a GPU outside any NVLink domain of several hosts."""
        return False, -1, -1, 0, -1, 0

    def barrier(self) -> None:
        """Also waits for what the current stream writes through views."""
        barrier(self._ctx)

    def support_type_location(self, memory_type: str, memory_location: str) -> bool:
        """False only for "continuous" and "chunked" where its ranks are on several hosts."""
        check_place(memory_type, memory_location)
        return self._on_one_host or memory_type not in MAPPED_LAYOUTS

    def destroy(self) -> None:
        """Frees this rank's part of its tensors and embeddings too. Waits for no other rank."""
        for tensor in list(self._tensors):
            tensor.close()
        self._context.close()

    @property
    def distributed_backend(self) -> str:
        """Always "nccl". Setting "nvshmem" warns, and changes nothing."""
        return "nccl"

    @distributed_backend.setter
    def distributed_backend(self, value: str) -> None:
        _check_backend(value)

    @property
    def _ctx(self) -> Context:
        if self._context.is_closed:
            raise ValueError("this communicator is destroyed")
        return self._context


def context_of(comm: object) -> Context:
    if not isinstance(comm, WholeMemoryCommunicator):
        raise TypeError(f"give a communicator, such as get_global_communicator(), not {comm!r}")
    return comm._ctx


def create_group_communicator(
    group_size: int = -1, comm_stride: int = 1
) -> WholeMemoryCommunicator:
    """This rank's group of ``group_size`` ranks that lie ``comm_stride`` apart. All call this."""
    ctx = world().joined()

    def read() -> tuple[int, int]:
        size = ctx.size if group_size == -1 else whole_number("group_size", group_size, 1)
        stride = whole_number("comm_stride", comm_stride, 1)
        if ctx.size % (size * stride):
            raise ValueError(
                f"{ctx.size} ranks make no whole groups of {size} with a stride of {stride}; "
                "the product of the two must divide the number of ranks"
            )
        return size, stride

    size, stride = check_consistent(
        ctx, read, lambda found: "groups of {} with stride {}".format(*found)
    )
    part = ctx.split((ctx.rank // (size * stride), ctx.rank % stride))
    assert part is not None
    return WholeMemoryCommunicator(part)


def split_communicator(
    comm: WholeMemoryCommunicator, color: int, key: int = 0
) -> WholeMemoryCommunicator | None:
    """The ranks that give this ``color``, in order of ``key``; or None if it is negative.

    All ranks of ``comm`` call this.
    """
    ctx, least = context_of(comm), -(1 << 63)
    color, key = check_consistent(
        ctx, lambda: (whole_number("color", color, least), whole_number("key", key, least))
    )
    part = ctx.split(color if color >= 0 else None, key)
    return WholeMemoryCommunicator(part) if part else None


def destroy_communicator(wm_comm: WholeMemoryCommunicator | None) -> None:
    """`WholeMemoryCommunicator.destroy`, unless it is None."""
    if wm_comm is not None:
        wm_comm.destroy()


def get_global_communicator(distributed_backend: str = "nccl") -> WholeMemoryCommunicator:
    """Of all ranks, which make the first call together. Before `init`, they are torch's."""
    _check_backend(distributed_backend)
    return _usual(world().size)


def get_local_node_communicator() -> WholeMemoryCommunicator:
    """Of ``local_size`` consecutive ranks. All ranks make the first call together."""
    return _usual(min(world().local_size, world().size))


def get_local_device_communicator() -> WholeMemoryCommunicator:
    """Of this rank alone."""
    return _usual(1)


def get_local_mnnvl_communicator() -> WholeMemoryCommunicator:
    """Always raises, as WholeGraph does outside an NVLink domain of several hosts."""
    raise RuntimeError(
        "spanmem maps no memory between hosts, so it has no MNNVL communicator; use "
        "get_local_node_communicator(), or the memory type 'distributed'"
    )


def comm_set_distributed_backend(
    wm_comm: WholeMemoryCommunicator, distributed_backend: str
) -> None:
    """Sets `WholeMemoryCommunicator.distributed_backend`."""
    wm_comm.distributed_backend = distributed_backend


def _usual(size: int) -> WholeMemoryCommunicator:
    ctx, known = world().joined(), world().usual
    if size not in known or known[size]._context.is_closed:
        alone = size == 1
        known[size] = (
            WholeMemoryCommunicator(ctx.single_rank()) if alone else create_group_communicator(size)
        )
    return known[size]


def _check_backend(name: str) -> None:
    if one_of("the distributed backend", name, ("nccl", "nvshmem")) == "nvshmem":
        warnings.warn("spanmem has no NVSHMEM backend, so it uses NCCL", stacklevel=3)
