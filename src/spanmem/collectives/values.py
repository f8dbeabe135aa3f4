"""Collectives that move values: arrays, tables, or whatever can be pickled, nested in any way.

All ranks of the context make the same calls in the same order. Each result is the caller's own, of
the sender's kind, and on a GPU is ordered on the caller's current stream.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from spanmem.collectives.call import CollectiveCall, check_rank
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.context import Context, resolve_joined

_Value = TypeVar("_Value")


def barrier(ctx: Context | None = None) -> None:
    """Return once every rank has called this, and has finished its work on mapped tensors."""
    ctx = resolve_joined(ctx)
    ctx.comm_runtime.progress.run(_barrier(ctx))


def barrier_async(ctx: Context | None = None) -> Pending[None]:
    """Start a `barrier`."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.start(_barrier(ctx))


def all_gather(value: _Value, ctx: Context | None = None) -> list[_Value]:
    """Return a copy of every rank's value, in rank order.

    For more than memory holds, see `AllGather`.
    """
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.run(_all_gather(ctx, value))


def all_gather_async(value: _Value, ctx: Context | None = None) -> Pending[list[_Value]]:
    """Start an `all_gather`."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.start(_all_gather(ctx, value))


def broadcast(value: Any = None, root: int = 0, ctx: Context | None = None) -> Any:
    """Return the value that rank ``root`` gave.

    The other ranks' values are ignored. The root gets its own object back.
    """
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.run(_broadcast(ctx, value, root))


def broadcast_async(value: Any = None, root: int = 0, ctx: Context | None = None) -> Pending[Any]:
    """Start a `broadcast`."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.start(_broadcast(ctx, value, root))


def all_to_all(values: Mapping[int, _Value], ctx: Context | None = None) -> dict[int, _Value]:
    """Send a value to each of some ranks, or to none, and return what came, by source in order."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.run(_all_to_all(ctx, values))


def all_to_all_async(
    values: Mapping[int, _Value], ctx: Context | None = None
) -> Pending[dict[int, _Value]]:
    """Start an `all_to_all`."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.start(_all_to_all(ctx, values))


def _barrier(ctx: Context) -> CallSteps[None]:
    for store in list(ctx.runtime.stores):
        store.before_barrier()
    yield from CollectiveCall(ctx, "barrier()").exchange({})


def _all_gather(ctx: Context, value: Any) -> CallSteps[list[Any]]:
    incoming = yield from CollectiveCall(ctx, "all_gather()").exchange_with_all(value)
    # Each value's frames are popped, so that they are freed before the next is rebuilt.
    return [incoming.pop(rank).deserialize(ctx.runtime, copied=True) for rank in range(ctx.size)]


def _broadcast(ctx: Context, value: Any, root: int) -> CallSteps[Any]:
    root = check_rank(ctx, "root", root)
    call = CollectiveCall(ctx, f"broadcast(root={root})")
    if ctx.rank == root:
        yield from call.broadcast(root, call.serialize(value))
        return value
    frames = yield from call.broadcast(root, None)
    return frames.deserialize(ctx.runtime)


def _all_to_all(ctx: Context, values: Mapping[int, Any]) -> CallSteps[dict[int, Any]]:
    if not isinstance(values, Mapping):
        raise TypeError(f"values must map ranks to what they get, not be a {type(values).__name__}")
    call = CollectiveCall(ctx, "all_to_all()")
    incoming = yield from call.exchange(
        {check_rank(ctx, "a key", rank): call.serialize(value) for rank, value in values.items()}
    )
    return {rank: incoming.pop(rank).deserialize(ctx.runtime) for rank in list(incoming)}
