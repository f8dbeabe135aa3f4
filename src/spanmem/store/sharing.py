"""Memory that the ranks take together, and that those on one host can all map."""

import contextlib
import fcntl
import mmap
import os
import struct
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from spanmem.collectives.values import all_gather
from spanmem.comm.descriptors import Service
from spanmem.context import Context
from spanmem.device.gpu import DriverError
from spanmem.files.agreement import on_all_ranks
from spanmem.memory.regions import Region

_POLL_SECONDS = 0.0002


class Unmappable(ValueError):
    """The ranks cannot reach each other's memory."""


@contextlib.contextmanager
def _lending(ctx: Context, own: int) -> Iterator[list[int]]:
    """Every rank's descriptor, or -1 where it has none. All ranks enter together."""
    descriptors = ctx._group.descriptors
    assert descriptors is not None

    def borrow() -> list[int]:
        return [
            number
            if number < 0 or member == ctx._comm.rank
            else stack.enter_context(descriptors.ask(member, Service.SHARD, number))
            for member, number in zip(ctx._team.members, numbers, strict=True)
        ]

    with contextlib.ExitStack() as stack:
        descriptors.offered[own] = own
        stack.callback(descriptors.offered.pop, own, None)
        numbers = all_gather(own, ctx)
        yield on_all_ranks(ctx, borrow)


def map_all(ctx: Context, location: str, sizes: Sequence[int]) -> Region:
    """Each rank brings its size, and all get the whole. If one raises, all do."""
    region = Region(ctx._manager, location, sizes[ctx.rank])

    def join() -> None:
        try:
            region.join(descriptors, sizes, ctx.rank)
        except DriverError as error:
            raise Unmappable(
                f"these GPUs cannot map each other's memory ({error}); choose layout='distributed'"
            ) from None

    try:
        with _lending(ctx, on_all_ranks(ctx, region.offer)) as descriptors:
            on_all_ranks(ctx, join)
        on_all_ranks(ctx, region.pin)
    except BaseException:
        region.free()
        raise
    return region


def own_of_all(ctx: Context, location: str, nbytes: int, rmm: bool) -> Region:
    """Each rank gets a region of its own, or none does."""
    made: list[Region] = []
    try:
        on_all_ranks(
            ctx, lambda: made.append(Region.private(ctx._manager, location, nbytes, rmm=rmm))
        )
    except BaseException:
        for region in made:
            region.free()
        raise
    return made.pop()


class Board:
    """For ranks that call alone: how often each has written, and a lock on each shard.

    All ranks make one together. The system frees the locks of a rank that dies.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx, own = ctx, -1 if ctx.rank else os.memfd_create("spanmem-board")
        with contextlib.ExitStack() as stack:
            if not ctx.rank:
                stack.callback(os.close, own)
                os.ftruncate(own, 8 * ctx.size)
            first = stack.enter_context(_lending(ctx, own))[0]
            self._file = os.open(f"/proc/self/fd/{first}", os.O_RDWR)  # afresh, for its own locks
        weakref.finalize(self, os.close, self._file)
        self.writes = np.frombuffer(mmap.mmap(self._file, 8 * ctx.size), np.int64)

    @contextlib.contextmanager
    def holding(self, shard: int) -> Iterator[None]:
        while not self._set(shard, fcntl.F_WRLCK):
            self._ctx._team.check()
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._set(shard, fcntl.F_UNLCK)

    def _set(self, shard: int, kind: int) -> bool:
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", kind, 0, shard, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True
