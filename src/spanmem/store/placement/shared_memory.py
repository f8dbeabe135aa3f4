"""Allocates regions on all ranks together, and maps those of a host's ranks into each other."""

import contextlib
from collections.abc import Iterator, Sequence

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.comm.transports.descriptors import DescriptorService
from spanmem.context import Context
from spanmem.device.gpu import DriverError
from spanmem.runtime.regions import Region


class Unmappable(ValueError):
    """The ranks cannot reach each other's memory."""


@contextlib.contextmanager
def all_gather_descriptors(ctx: Context, own: int) -> Iterator[list[int]]:
    """Yield a file descriptor for each rank's ``own``, or -1 where that is -1.

    All ranks enter together, and must be on one host. The others' are closed on leaving.
    """
    server = ctx.comm_runtime.descriptors
    assert server is not None

    def request_all() -> list[int]:
        descriptors = []
        for member, number in zip(ctx.process_group.members, numbers, strict=True):
            if number < 0 or member == ctx.communicator.rank:
                descriptors.append(number)
            else:
                request = server.request(member, DescriptorService.SHARD, number)
                descriptors.append(stack.enter_context(request))
        return descriptors

    with contextlib.ExitStack() as stack:
        server.offered[own] = own
        stack.callback(server.offered.pop, own, None)
        numbers = all_gather(own, ctx)
        yield on_all_ranks(ctx, request_all)


def allocate_mapped(ctx: Context, location: str, sizes: Sequence[int]) -> Region:
    """Return a region in which each rank's share of ``sizes`` follows the last one's.

    All ranks call this together, and if one raises then all do.
    """
    region = Region(ctx.runtime, location, sizes[ctx.rank])

    def map_shares() -> None:
        try:
            region.map_shares(descriptors, sizes, ctx.rank)
        except DriverError as error:
            raise Unmappable(
                f"these GPUs cannot map each other's memory ({error}); choose layout='distributed'"
            ) from None

    try:
        own = on_all_ranks(ctx, region.create_share)
        with all_gather_descriptors(ctx, own) as descriptors:
            on_all_ranks(ctx, map_shares)
        on_all_ranks(ctx, region.page_lock)
    except BaseException:
        region.free()
        raise
    return region


def allocate_private(ctx: Context, location: str, nbytes: int, *, rmm: bool) -> Region:
    """Return a region that only this rank can reach. Either all ranks get one, or all raise."""
    made: list[Region] = []

    def allocate() -> None:
        made.append(Region.private(ctx.runtime, location, nbytes, rmm=rmm))

    try:
        on_all_ranks(ctx, allocate)
    except BaseException:
        for region in made:
            region.free()
        raise
    return made.pop()
