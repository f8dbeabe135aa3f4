"""All-reduce."""

import operator
import sys
from collections.abc import Callable, Sized
from functools import reduce
from typing import Any

import numpy as np

from spanmem.collectives.call import CollectiveCall
from spanmem.collectives.serialization import ValueFrames
from spanmem.comm.groups.progress import CallSteps, Pending
from spanmem.context import Context, resolve_joined
from spanmem.device import arrays

_Op = str | Callable[[Any, Any], Any]

# NumPy, CuPy and torch all have these names. As there, a NaN wins a comparison.
_FOR_ARRAYS = {"sum": "add", "min": "minimum", "max": "maximum", "prod": "multiply"}
_FOR_SCALARS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": lambda a, b: b if b != b or b < a else a,
    "max": lambda a, b: b if b != b or b > a else a,
    "prod": operator.mul,
}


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
        return _by_function(ctx, value, op)
    if not isinstance(op, str) or op not in _FOR_ARRAYS:
        raise ValueError(f"op must be 'sum', 'min', 'max', 'prod' or a function, not {op!r}")
    if arrays.is_array(value):
        return _of_arrays(ctx, value, op)
    if value is None or isinstance(value, Sized):
        raise TypeError(
            f"all_reduce(op={op!r}) takes a number or an array, not a {type(value).__name__}; "
            "make it an array, or give a function as op"
        )
    return _of_scalars(ctx, value, op)


def _fold(ctx: Context, op: Callable[[Any, Any], Any], found: dict[int, ValueFrames]) -> Any:
    """Each is opened in its turn, so the rest can lie spilled."""
    return reduce(op, (found.pop(rank).deserialize(ctx.runtime) for rank in range(ctx.size)))


def _of_scalars(ctx: Context, value: Any, op: str) -> CallSteps[Any]:
    if isinstance(value, np.bool_) and op == "sum":
        value = bool(value)  # NumPy's would be ored, where Python's are counted
    call = CollectiveCall(ctx, f"all_reduce(a number, op={op!r})")
    found = yield from call.trade(dict.fromkeys(range(ctx.size), call.pack(value)))
    return _fold(ctx, _FOR_SCALARS[op], found)


def _by_function(ctx: Context, value: Any, op: Callable[[Any, Any], Any]) -> CallSteps[Any]:
    call = CollectiveCall(ctx, "all_reduce(op=a function)")
    found = yield from call.trade({0: call.pack(value)})
    with call.relied_on():
        result = _fold(ctx, op, found) if ctx.rank == 0 else None
        freight = yield from call.spread(0, call.pack(result) if ctx.rank == 0 else None)
    return result if ctx.rank == 0 else freight.deserialize(ctx.runtime)


def _of_arrays(ctx: Context, value: Any, op: str) -> CallSteps[Any]:
    """Small arrays go whole to all ranks. Of a large one each rank reduces a share."""
    array = value.detach() if arrays.is_tensor(value) else arrays.as_array(value)
    library = sys.modules[type(array).__module__.partition(".")[0]]
    if getattr(array.dtype, "kind", "f") not in "biufcmM":
        raise TypeError(f"all_reduce(op={op!r}) takes an array of numbers, not of {array.dtype}")
    function, flat = getattr(library, _FOR_ARRAYS[op]), array.reshape(-1)
    function(flat[:0], flat[:0])  # raises now, if it will

    on_gpu = getattr(array, "is_cuda", False)
    kind = f"{library.__name__}{' GPU' * on_gpu} {str(array.dtype).removeprefix('torch.')}"
    call = CollectiveCall(ctx, f"all_reduce({kind} of shape {tuple(array.shape)}, op={op!r})")
    result = library.empty_like(flat)

    def fold_into(target: Any, found: dict[int, ValueFrames]) -> None:
        target[:] = found.pop(0).deserialize(ctx.runtime)
        for rank in range(1, ctx.size):
            function(target, found.pop(rank).deserialize(ctx.runtime), out=target)

    # Processors differ on the lesser of 0.0 and -0.0, so for that only one may decide.
    if flat.nbytes <= call.max_inline_bytes and not (op in ("min", "max") and "float" in kind):
        fold_into(result, (yield from call.trade(dict.fromkeys(range(ctx.size), call.pack(flat)))))
        return result.reshape(array.shape)
    cuts = [len(flat) * rank // ctx.size for rank in range(ctx.size + 1)]
    shares = [slice(*cuts[rank : rank + 2]) for rank in range(ctx.size)]
    found = yield from call.trade({rank: call.pack(flat[s]) for rank, s in enumerate(shares)})
    with call.relied_on():
        fold_into(ours := result[shares[ctx.rank]], found)
        found = yield from call.trade(dict.fromkeys(ctx.process_group.peers(), call.pack(ours)))
    for rank in list(found):
        result[shares[rank]] = found.pop(rank).deserialize(ctx.runtime)
    return result.reshape(array.shape)
