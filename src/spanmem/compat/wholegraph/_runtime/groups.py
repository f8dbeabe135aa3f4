"""Makes communicators, by splitting the job's ranks into groups."""

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._runtime.communicator import (
    WholeMemoryCommunicator,
    check_backend,
    context_of,
)
from spanmem.compat.wholegraph._runtime.world import current_world
from spanmem.config import whole_number

_MIN_INT64 = -(1 << 63)


def create_group_communicator(
    group_size: int = -1, comm_stride: int = 1
) -> WholeMemoryCommunicator:
    """Return this rank's group of ``group_size`` ranks that lie ``comm_stride`` apart.

    All ranks call this together.
    """
    world = current_world()
    ctx = world.join()

    def check_arguments() -> tuple[int, int]:
        size = ctx.size if group_size == -1 else whole_number("group_size", group_size, 1)
        stride = whole_number("comm_stride", comm_stride, 1)
        if ctx.size % (size * stride):
            raise ValueError(
                f"{ctx.size} ranks make no whole groups of {size} with a stride of {stride}; "
                "the product of the two must divide the number of ranks"
            )
        return size, stride

    size, stride = check_consistent(
        ctx, check_arguments, lambda checked: "groups of {} with stride {}".format(*checked)
    )
    color = ctx.rank // (size * stride), ctx.rank % stride
    group_ctx = ctx.split(color)
    assert group_ctx is not None
    return world.new_communicator(group_ctx)


def split_communicator(
    comm: WholeMemoryCommunicator, color: int, key: int = 0
) -> WholeMemoryCommunicator | None:
    """Return the ranks that give this ``color``, in order of ``key``, or None if it is negative.

    All ranks of ``comm`` call this together.
    """
    ctx = context_of(comm)

    def check_arguments() -> tuple[int, int]:
        return whole_number("color", color, _MIN_INT64), whole_number("key", key, _MIN_INT64)

    color, key = check_consistent(ctx, check_arguments)
    group_ctx = ctx.split(color if color >= 0 else None, key)
    return current_world().new_communicator(group_ctx) if group_ctx else None


def get_global_communicator(distributed_backend: str = "nccl") -> WholeMemoryCommunicator:
    """Return the communicator of all ranks, which make the first call together.

    Before `init`, the ranks are those of torch's process group.
    """
    check_backend(distributed_backend)
    return _builtin_communicator(current_world().size)


def get_local_node_communicator() -> WholeMemoryCommunicator:
    """Return the communicator of ``local_size`` consecutive ranks.

    All ranks make the first call together.
    """
    world = current_world()
    return _builtin_communicator(min(world.local_size, world.size))


def get_local_device_communicator() -> WholeMemoryCommunicator:
    """Return the communicator of this rank alone."""
    return _builtin_communicator(1)


def get_local_mnnvl_communicator() -> WholeMemoryCommunicator:
    """Always raise, as WholeGraph does outside an NVLink domain of several hosts."""
    raise RuntimeError(
        "spanmem maps no memory between hosts, so it has no MNNVL communicator; use "
        "get_local_node_communicator(), or the memory type 'distributed'"
    )


def _builtin_communicator(size: int) -> WholeMemoryCommunicator:
    """Return the one communicator of ``size`` consecutive ranks, made anew if it was destroyed."""
    world = current_world()
    ctx = world.join()
    comm = world.builtin_communicators.get(size)
    if comm is None or comm.is_destroyed:
        if size == 1:
            comm = world.new_communicator(ctx.single_rank())
        else:
            comm = create_group_communicator(size)
        world.builtin_communicators[size] = comm
    return comm
