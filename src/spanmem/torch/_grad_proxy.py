"""The tensor that torch's gradient tools see as the ``grad`` of an embedding's rows."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch

from spanmem.torch._gradients import SparseGradient
from spanmem.torch._interop import private_api
from spanmem.torch._interop.tracing import uncompiled

_METADATA = {"device", "dtype", "grad_fn", "layout", "requires_grad", "requires_grad_"}
_METADATA |= {"shape", "ndim", "dim", "size", "numel", "element_size", "__hash__"}


class GradProxy(torch.Tensor):  # type: ignore[misc]
    """A tensor of no elements, which passes operations on to a `SparseGradient`.

    It has the operations that clipping, ``GradScaler`` and ``zero_grad`` use. Any other raises,
    since on no elements it would quietly give a wrong answer.
    """

    gradient: SparseGradient

    @classmethod
    def of(cls, gradient: SparseGradient) -> Self:
        # torch groups gradients by dtype, and a subclass takes its group off the fused path.
        # As float64, this one leaves the dense gradients on it.
        proxy: Self = torch.empty(0, dtype=torch.float64, device=gradient.device).as_subclass(cls)
        proxy.gradient = gradient
        return proxy

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ == "__set__" and args[0] is args[1]:  # as in ``grad.data *= 2``
            return None
        is_property = func.__name__ in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "that") if is_property else func.__name__
        if func.__name__ == "__set__" and name != "requires_grad":
            raise _unsupported(f"{name} to assign")
        if name in _METADATA or name.startswith("is_"):
            return super().__torch_function__(func, types, args, kwargs)
        if name in _OPERATIONS and args and isinstance(args[0], GradProxy | list | tuple):
            return uncompiled(_OPERATIONS[name], *args, **kwargs or {})
        raise _unsupported(name)

    def __repr__(self) -> str:
        return "<the gradient of a spanmem Embedding's rows>"


def _unsupported(what: str) -> RuntimeError:
    """Return the error. It is no TypeError, which torch would replace with one of no reason."""
    return RuntimeError(
        f"the gradient of a spanmem Embedding is sparse and spread over the ranks, so it has no "
        f"{what}; it has norm(), isfinite(), mul_(), div_(), clamp_() and zero_(). To pass over it "
        "in a loop, skip the parameters whose numel() is 0, and tell FSDP to ignore them"
    )


def _itself(proxy: GradProxy) -> GradProxy:
    return proxy


def _norm(proxy: GradProxy, ord: Any = None, *, p: Any = None, **options: Any) -> torch.Tensor:
    order = p if ord is None else ord  # Tensor.norm calls it p, and torch.linalg calls it ord
    order = 2.0 if order in (None, "fro") else float(order)
    if order <= 0 or options.get("dim") is not None or options.get("out") is not None:
        raise _unsupported("norm along a dimension, or of an order that is not positive")
    return proxy.gradient.norm(order)


def _max_magnitude(proxy: GradProxy) -> torch.Tensor:
    """Return the largest magnitude, which is NaN if any value is, and else infinite if any is."""
    return proxy.gradient.norm(math.inf)


def _multiply(proxy: GradProxy, factor: Any) -> GradProxy:
    if isinstance(factor, torch.Tensor):
        if factor.numel() != 1:
            raise _unsupported("product with more than one number")
        factor = factor.detach().reshape(()).to(proxy.device, torch.float32)
    proxy.gradient.multiply(factor)
    return proxy


def _divide(proxy: GradProxy, divisor: Any) -> GradProxy:
    return _multiply(proxy, 1 / divisor)


def _clamp(proxy: GradProxy, min: Any = None, max: Any = None) -> GradProxy:
    lowest = -math.inf if min is None else float(min)
    highest = math.inf if max is None else float(max)
    if not lowest <= 0 <= highest:
        raise _unsupported("clamp to a range without 0")
    proxy.gradient.clamp(lowest, highest)
    return proxy


def _zero(proxy: GradProxy) -> GradProxy:
    proxy.gradient.clear()
    return proxy


def _unscale(proxies: list[GradProxy], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """Do what ``GradScaler`` asks for. An overflow on any rank is found on all."""
    for proxy in proxies:
        found_inf.masked_fill_(~_max_magnitude(proxy).isfinite(), 1.0)
        _multiply(proxy, inv_scale)


def _for_each(method: str) -> Callable[..., list[torch.Tensor]]:
    return lambda grads, *args: [getattr(grad, method)(*args) for grad in grads]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "data": _itself,
    "detach": _itself,
    "float": _itself,
    "norm": _norm,
    "linalg_norm": _norm,
    "linalg_vector_norm": _norm,
    "isfinite": lambda proxy: _max_magnitude(proxy).isfinite(),
    "isinf": lambda proxy: _max_magnitude(proxy).isinf(),
    "isnan": lambda proxy: _max_magnitude(proxy).isnan(),
    "mul_": _multiply,
    "div_": _divide,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": lambda proxy, highest: _clamp(proxy, max=highest),
    "clip_": _clamp,
    "zero_": _zero,
    private_api.UNSCALE: _unscale,
}
_OPERATIONS |= {name: _for_each(method) for name, method in private_api.FOREACH_METHODS.items()}
