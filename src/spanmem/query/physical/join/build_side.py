"""Chooses a join's build side, by reading the side that seems smaller until one of them ends."""

from collections.abc import Sequence

from spanmem.context import Context
from spanmem.query.logical.join import LEFT, RIGHT
from spanmem.query.physical.task_context import BatchStream, GlobalSize, TaskContext, global_sizes

CHEAP_BROADCAST_BYTES = 1 << 20
"""What is worth sending to all ranks, however small the other side is."""


def expected_build_side(estimates: Sequence[int]) -> int:
    return LEFT if estimates[LEFT] < estimates[RIGHT] else RIGHT


async def measure_sides(
    ctx: Context, task: TaskContext, streams: list[BatchStream], estimates: Sequence[int]
) -> list[GlobalSize]:
    """Read one side to its end, and enough of the other to judge. All ranks call this.

    ``estimates`` are guesses at the sides' rows. While they hold, the larger side is not even
    opened, so that it can later be read through the smaller side's runtime filters.
    """

    def expected_size(side: int) -> tuple[bool, int]:
        stream = streams[side]
        is_too_large = not task.fits(stream.nbytes, stream.rows)
        return is_too_large, max(estimates[side], stream.rows)

    side, has_paused = expected_build_side(estimates), False
    await streams[side].open()
    while await streams[side].read_ahead():
        if expected_size(1 - side) >= expected_size(side):
            continue
        if not streams[1 - side].is_open:
            if task.has_paused_side:  # Each open scan holds memory, so there must be few.
                continue
            task.has_paused_side = has_paused = True
            await streams[1 - side].open()
        side = 1 - side

    ended, other = streams[side], streams[1 - side]
    sent_bytes = ended.nbytes * (ctx.size - 1)
    if sent_bytes > CHEAP_BROADCAST_BYTES // ctx.size:
        await other.open()
        enough = min(ended.nbytes * ctx.size, task.operator_budget)
        while other.nbytes <= enough and await other.read_ahead():
            pass
    if has_paused:
        task.has_paused_side = False
    return await global_sizes(ctx, task, [stream.size for stream in streams])
