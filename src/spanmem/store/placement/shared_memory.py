"""Memory that the ranks take together, and that those on one host can all map."""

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
def lending(ctx: Context, own: int) -> Iterator[list[int]]:
    """Every rank's descriptor, or -1 where it has none. All ranks enter together."""
    descriptors = ctx.comm_runtime.descriptors
    assert descriptors is not None

    def borrow() -> list[int]:
        return [
            number
            if number < 0 or member == ctx.communicator.rank
            else stack.enter_context(descriptors.request(member, DescriptorService.SHARD, number))
            for member, number in zip(ctx.process_group.members, numbers, strict=True)
        ]

    with contextlib.ExitStack() as stack:
        descriptors.offered[own] = own
        stack.callback(descriptors.offered.pop, own, None)
        numbers = all_gather(own, ctx)
        yield on_all_ranks(ctx, borrow)


def map_all(ctx: Context, location: str, sizes: Sequence[int]) -> Region:
    """Each rank brings its size, and all get the whole. If one raises, all do."""
    region = Region(ctx.runtime, location, sizes[ctx.rank])

    def join() -> None:
        try:
            region.map_shares(descriptors, sizes, ctx.rank)
        except DriverError as error:
            raise Unmappable(
                f"these GPUs cannot map each other's memory ({error}); choose layout='distributed'"
            ) from None

    try:
        with lending(ctx, on_all_ranks(ctx, region.create_share)) as descriptors:
            on_all_ranks(ctx, join)
        on_all_ranks(ctx, region.page_lock)
    except BaseException:
        region.free()
        raise
    return region


def own_of_all(ctx: Context, location: str, nbytes: int, rmm: bool) -> Region:
    """Each rank gets a region of its own, or none does."""
    made: list[Region] = []
    try:
        on_all_ranks(
            ctx, lambda: made.append(Region.private(ctx.runtime, location, nbytes, rmm=rmm))
        )
    except BaseException:
        for region in made:
            region.free()
        raise
    return made.pop()
