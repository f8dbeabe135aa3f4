"""Runs a step on the ranks so that its error, wherever it arises, is raised as itself on all.

Every function here is collective: all ranks must call it. Since all ranks then raise together, none
is left waiting in a later call, and the context stays usable.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from spanmem.collectives.values import all_gather, broadcast
from spanmem.context import Context
from spanmem.errors import RankFailed

_Result = TypeVar("_Result")


def on_first_rank(ctx: Context, step: Callable[[], _Result]) -> _Result:
    """Run ``step`` on rank 0, and return its result, or raise its error, on every rank."""
    outcome = _run_and_catch(step) if ctx.rank == 0 else None
    result, error = broadcast(outcome, ctx=ctx)
    if error:
        raise error
    return cast(_Result, result)


def on_all_ranks(ctx: Context, step: Callable[[], _Result]) -> _Result:
    """Run ``step`` on every rank, and return this rank's own result.

    If it fails anywhere, all ranks raise the error of the lowest rank on which it failed.
    """
    result, own_error = _run_and_catch(step)
    for rank, error in enumerate(all_gather(own_error, ctx)):
        if own_error and rank == ctx.rank:
            raise own_error  # Unlike the gathered copy, this has its traceback.
        if error:
            raise error
    return cast(_Result, result)


def check_consistent(
    ctx: Context | None, step: Callable[[], _Result], gist: Callable[[_Result], str] | None = None
) -> _Result:
    """Run ``step`` as `on_all_ranks` does, and check that the ranks' results agree.

    ``gist`` describes a result in words. If the descriptions differ, all ranks raise `ValueError`
    with two of them. With one rank, or no ``ctx``, this only runs the step.
    """
    if ctx is None or ctx.size == 1:
        return step()
    result = on_all_ranks(ctx, step)
    if gist is None:
        return result
    gists = all_gather(gist(result), ctx)
    for rank, other in enumerate(gists):
        if other != gists[0]:
            raise ValueError(
                f"rank 0 has {gists[0]}, but rank {rank} has {other}; all ranks must give the same"
            )
    return result


def _run_and_catch(step: Callable[[], _Result]) -> tuple[_Result | None, Exception | None]:
    """Return the step's result or its error. A lost rank is raised, since no call can follow."""
    try:
        return step(), None
    except RankFailed:
        raise
    except Exception as error:
        return None, error
