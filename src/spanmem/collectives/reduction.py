"""The all-reduce, of numbers, of arrays, or of any values by a function."""

import operator
import sys
from collections.abc import Callable, Sized
from functools import reduce
from typing import Any

import numpy as np

from spanmem.collectives.call import CollectiveCall
from spanmem.collectives.row_ranges import even_share
from spanmem.collectives.serialization import ValueFrames
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.context import Context, resolve_joined
from spanmem.device import arrays

_Combine = Callable[[Any, Any], Any]
_Op = str | _Combine


def _minimum(first: Any, second: Any) -> Any:
    """Return the lesser number, or as NumPy does a NaN if either is one."""
    is_nan = second != second
    return second if is_nan or second < first else first


def _maximum(first: Any, second: Any) -> Any:
    is_nan = second != second
    return second if is_nan or second > first else first


_SCALAR_FUNCTIONS: dict[str, _Combine] = {
    "sum": operator.add,
    "min": _minimum,
    "max": _maximum,
    "prod": operator.mul,
}
# NumPy, CuPy and torch all have functions of these names.
_ARRAY_FUNCTIONS = {"sum": "add", "min": "minimum", "max": "maximum", "prod": "multiply"}


def all_reduce(value: Any, op: _Op = "sum", ctx: Context | None = None) -> Any:
    """Combine every rank's value, from rank 0's on. All ranks get the same bits.

    "sum", "min", "max" and "prod" take numbers, or arrays of one kind, dtype and shape, and keep
    those. A function ``op(so_far, next)`` takes any values, tables too, and runs on rank 0.
    """
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.run(_all_reduce(ctx, value, op))


def all_reduce_async(value: Any, op: _Op = "sum", ctx: Context | None = None) -> Pending[Any]:
    """Start an `all_reduce`."""
    ctx = resolve_joined(ctx)
    return ctx.comm_runtime.progress.start(_all_reduce(ctx, value, op))


def _all_reduce(ctx: Context, value: Any, op: _Op) -> CallSteps[Any]:
    if callable(op):
        return _reduce_by_function(ctx, value, op)
    if not isinstance(op, str) or op not in _ARRAY_FUNCTIONS:
        raise ValueError(f"op must be 'sum', 'min', 'max', 'prod' or a function, not {op!r}")
    if arrays.is_array(value):
        return _reduce_arrays(ctx, value, op)
    if value is None or isinstance(value, Sized):
        raise TypeError(
            f"all_reduce(op={op!r}) takes a number or an array, not a {type(value).__name__}; "
            "make it an array, or give a function as op"
        )
    return _reduce_scalars(ctx, value, op)


def _fold(ctx: Context, combine: _Combine, incoming: dict[int, ValueFrames]) -> Any:
    """Combine values in rank order. Each is rebuilt in its turn, so the rest can stay spilled."""
    values = (incoming.pop(rank).deserialize(ctx.runtime) for rank in range(ctx.size))
    return reduce(combine, values)


def _reduce_scalars(ctx: Context, value: Any, op: str) -> CallSteps[Any]:
    if isinstance(value, np.bool_) and op == "sum":
        value = bool(value)  # NumPy's would be ored, where Python's are counted
    call = CollectiveCall(ctx, f"all_reduce(a number, op={op!r})")
    incoming = yield from call.exchange_with_all(value)
    return _fold(ctx, _SCALAR_FUNCTIONS[op], incoming)


def _reduce_by_function(ctx: Context, value: Any, combine: _Combine) -> CallSteps[Any]:
    """Gather the values to rank 0, combine them there, and broadcast the result."""
    call = CollectiveCall(ctx, "all_reduce(op=a function)")
    incoming = yield from call.exchange({0: call.serialize(value)})
    with call.failing_all_ranks_on_error():
        if ctx.rank == 0:
            result = _fold(ctx, combine, incoming)
            yield from call.broadcast(0, call.serialize(result))
            return result
        frames = yield from call.broadcast(0, None)
    return frames.deserialize(ctx.runtime)


def _reduce_arrays(ctx: Context, value: Any, op: str) -> CallSteps[Any]:
    """Reduce a small array whole on every rank. Of a large one, each rank reduces a share."""
    array = value.detach() if arrays.is_tensor(value) else arrays.as_array(value)
    if getattr(array.dtype, "kind", "f") not in "biufcmM":
        raise TypeError(f"all_reduce(op={op!r}) takes an array of numbers, not of {array.dtype}")
    library = sys.modules[type(array).__module__.partition(".")[0]]
    combine = getattr(library, _ARRAY_FUNCTIONS[op])
    flat = array.reshape(-1)
    combine(flat[:0], flat[:0])  # if the dtype will not do, this raises before anything is sent

    device = " GPU" if getattr(array, "is_cuda", False) else ""
    dtype = str(array.dtype).removeprefix("torch.")
    described = f"{library.__name__}{device} {dtype} of shape {tuple(array.shape)}"
    call = CollectiveCall(ctx, f"all_reduce({described}, op={op!r})")
    result = library.empty_like(flat)

    def fold_into(target: Any, incoming: dict[int, ValueFrames]) -> None:
        target[:] = incoming.pop(0).deserialize(ctx.runtime)
        for rank in range(1, ctx.size):
            combine(target, incoming.pop(rank).deserialize(ctx.runtime), out=target)

    # Processors differ on the lesser of 0.0 and -0.0, so for each element only one may decide.
    depends_on_processor = op in ("min", "max") and "float" in dtype
    if flat.nbytes <= call.max_inline_bytes and not depends_on_processor:
        incoming = yield from call.exchange_with_all(flat)
        fold_into(result, incoming)
        return result.reshape(array.shape)

    ranges = [even_share(len(flat), rank, ctx.size) for rank in range(ctx.size)]
    shares = [slice(each.start, each.stop) for each in ranges]
    incoming = yield from call.exchange(
        {rank: call.serialize(flat[share]) for rank, share in enumerate(shares)}
    )
    with call.failing_all_ranks_on_error():
        own_share = result[shares[ctx.rank]]
        fold_into(own_share, incoming)
        peers = ctx.process_group.peers()
        incoming = yield from call.exchange(dict.fromkeys(peers, call.serialize(own_share)))
    for rank in list(incoming):
        result[shares[rank]] = incoming.pop(rank).deserialize(ctx.runtime)
    return result.reshape(array.shape)
