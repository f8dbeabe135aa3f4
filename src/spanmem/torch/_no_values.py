"""Refuses to treat the placeholder parameter as if it held an embedding's rows.

It has no elements, so initialising, averaging or penalising it would quietly leave the rows out.
A ``torch.save`` of a model's detached parameters names `NoValues` and this module: keep both names.
"""

from typing import Any

import torch

from spanmem.torch._interop.private_api import ignoring_subclasses

_HARMLESS_IN_PLACE = {"requires_grad_", "share_memory_", "detach_"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_SKIP_IT = "To leave the rows out, skip the parameters whose numel() is 0"


class NoValues(torch.Tensor):  # type: ignore[misc]
    """The placeholder, or its ``data``. Reading it gives no elements, and writing to it raises."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            raise RuntimeError(
                "torch.autograd.grad cannot return the gradient of a spanmem Embedding's rows; use "
                f"backward(). {_SKIP_IT}"
            )
        with ignoring_subclasses():
            if _writes_values(func, args, kwargs):
                raise RuntimeError(
                    "this parameter only stands for a spanmem Embedding's rows, so writing to it "
                    f"would change none; set them with init= or load_state_dict(). {_SKIP_IT}"
                )
            result = func(*args, **kwargs)
        if type(result) is not torch.Tensor and not isinstance(result, list | tuple):
            return result
        if func.__name__ == "detach" or _is_access_to_data(func, "__get__"):
            return result.as_subclass(NoValues)
        if func.__name__ in ("to", "type_as") and not isinstance(args[0], NoValues):
            return result  # only its dtype and device were used
        for each in _tensors_in(result):
            if each.grad_fn is not None:
                each.register_hook(_refuse_penalty)
        return result


def _writes_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call would write to a `NoValues`. A model's ``to()`` may convert one."""
    if _is_access_to_data(func, "__set__"):
        old, new = args
        is_conversion = (old.dtype, old.device) != (new.dtype, new.device)
        return not (is_conversion or isinstance(new, NoValues))
    name = func.__name__
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if not is_in_place or name in _HARMLESS_IN_PLACE:
        return False
    target = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
    return any(isinstance(each, NoValues) for each in _tensors_in(target))


def _is_access_to_data(func: Any, access: str) -> bool:
    return bool(func.__name__ == access and func.__self__ is torch.Tensor.data)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _refuse_penalty(grad: torch.Tensor | None) -> None:
    """Raise in the backward pass, except for ``0 * p.sum()``, which only marks a parameter used."""
    if grad is not None and (grad.numel() == 0 or grad.any()):
        raise RuntimeError(
            "this loss uses the parameter that only stands for a spanmem Embedding's rows; give "
            f"its optimizer weight_decay, or penalise the rows that you look up. {_SKIP_IT}"
        )
