"""Every private name of torch's that this package calls.

tests/torch/test_private_api.py fails if one of them changes. It also covers the hooks of
``torch.nn.Module`` that `Embedding` overrides, which can only be written in that class.
"""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

# ruff: noqa: SLF001

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""The ``__torch_function__`` of a subclass that has only a ``__torch_dispatch__``."""
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
"""A context in which tensor subclasses' ``__torch_function__`` is not called."""
TO_COPY = torch.ops.aten._to_copy.default
"""The operator behind ``Tensor.to``."""

FOREACH_METHODS = {
    "_foreach_norm": "norm",
    "_foreach_mul_": "mul_",
    "_foreach_clamp_min_": "clamp_min_",
    "_foreach_clamp_max_": "clamp_max_",
}
"""The functions by which torch clips a list of gradients, and the method that each applies."""
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""The function by which ``GradScaler`` unscales a list of gradients."""


def current_backward_pass() -> int | None:
    """Return the number of the backward pass that this thread is in, if any."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def make_wrapper_subclass(cls: type, shape: Any, **layout: Any) -> Any:
    """Return an instance of a tensor subclass that has a shape, but no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, **layout)


def is_mutating(operator: Any) -> bool:
    """Return whether an ATen operator writes to an argument."""
    return bool(operator._schema.is_mutable)


def hide_from_the_compiler(tensor_subclass: type) -> None:
    """Make torch.compile break its graph at any operation on a subclass that it cannot trace."""
    import torch._dynamo.config  # slow to import, but any optimizer has done so

    torch._dynamo.config.nontraceable_tensor_subclasses.add(tensor_subclass)


def ignore_in_ddp(module: torch.nn.Module, parameter_names: Iterable[str]) -> None:
    """Make DistributedDataParallel leave some of a module's parameters alone."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    module._ddp_params_and_buffers_to_ignore = {*ignored, *parameter_names}


def is_loading_strictly() -> bool:
    """Return the ``strict`` of the running ``load_state_dict``, which tells each submodule True."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame is None or bool(frame.f_locals["strict"])
