"""Steps whose error, wherever it arises, is raised as itself on every rank."""

from collections.abc import Callable
from typing import TypeVar

from spanmem.collectives.values import all_gather, broadcast
from spanmem.context import Context
from spanmem.errors import RankFailed

_Result = TypeVar("_Result")


def on_first_rank(ctx: Context, step: Callable[[], _Result]) -> _Result:
    """Rank 0 takes the step, and all get its result."""
    outcome = _attempt(step) if ctx.rank == 0 else None
    results, error = broadcast(outcome, ctx=ctx)
    if error:
        raise error
    return results[0]  # type: ignore[no-any-return]


def on_all_ranks(ctx: Context, step: Callable[[], _Result]) -> _Result:
    """Each rank takes the step and keeps its own result. The lowest rank's error is raised."""
    results, own = _attempt(step)
    for rank, error in enumerate(all_gather(own, ctx)):
        if error:
            raise own if own and rank == ctx.rank else error
    return results[0]


def check_consistent(
    ctx: Context | None, step: Callable[[], _Result], gist: Callable[[_Result], str] | None = None
) -> _Result:
    """`on_all_ranks`, where there are several. Raises unless their results have the same gist."""
    if ctx is None or ctx.size == 1:
        return step()
    result = on_all_ranks(ctx, step)
    gists = all_gather(gist(result), ctx) if gist else []
    for rank, other in enumerate(gists):
        if other != gists[0]:
            raise ValueError(
                f"rank 0 has {gists[0]}, but rank {rank} has {other}; all ranks must give the same"
            )
    return result


def _attempt(step: Callable[[], _Result]) -> tuple[list[_Result], Exception | None]:
    try:
        return [step()], None
    except RankFailed:
        raise
    except Exception as error:
        return [], error
