"""Keeps the embeddings' placeholder parameters out of torch's optimizers and out of DDP.

Both take all of ``model.parameters()``, and neither has a hook to decline one. A dense optimizer
that held a placeholder would clear the rows' gradients before their own step, would have them
unscaled twice, and could not load a state that was saved without it. DDP would wait for its
gradient in every step. So the first embedding wraps one method of each. For a model with no
embedding, the wrappers change nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from spanmem.torch._interop.private_api import ignore_in_ddp
from spanmem.torch._placeholder import PlaceholderParameter


@functools.cache
def exclude_placeholders() -> None:
    """Install the wrappers, once."""
    optimizer, ddp = torch.optim.Optimizer, DistributedDataParallel
    optimizer.add_param_group = _wrap_add_param_group(optimizer.add_param_group)
    ddp.__init__ = _wrap_ddp_init(ddp.__init__)


def check_shared_by_torch_ranks(placeholder: PlaceholderParameter) -> None:
    """Raise if torch has several processes that spanmem does not know of, as after ``mp.spawn``."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    processes = torch.distributed.get_world_size()
    if processes > 1 and placeholder.gradient.backend.ctx.comm_runtime.world.size == 1:
        raise RuntimeError(
            f"torch.distributed has {processes} processes, but each would train a spanmem "
            "Embedding of its own; start them with torchrun, and make it inside `with sm.init():`"
        )


def _wrap_add_param_group(add_param_group: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(add_param_group)
    def wrapper(self: Any, param_group: Any) -> None:
        is_dense = not getattr(self, "_trains_spanmem_rows", False)
        if is_dense and isinstance(param_group, dict) and "params" in param_group:
            param_group["params"] = _without_placeholders(param_group["params"])
        add_param_group(self, param_group)

    return wrapper


def _without_placeholders(params: Any) -> Any:
    """Filter a group's "params": one tensor, or tensors that may come as (name, tensor)."""
    if isinstance(params, set):
        return params  # for torch to refuse
    kept = []
    for given in [params] if isinstance(params, torch.Tensor) else params:
        parameter = given[1] if isinstance(given, tuple) else given
        if not isinstance(parameter, PlaceholderParameter):
            kept.append(given)
    return kept


def _wrap_ddp_init(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        placeholder_names = []
        trains_dense_parameters = False
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if isinstance(parameter, PlaceholderParameter):
                placeholder_names.append(name)
                if parameter.requires_grad:
                    check_shared_by_torch_ranks(parameter)
            elif parameter.requires_grad:
                trains_dense_parameters = True
        # DDP refuses a model with nothing to train, so it keeps the placeholders of such a one.
        if placeholder_names and trains_dense_parameters:
            ignore_in_ddp(module, placeholder_names)
        init(self, module, *args, **kwargs)

    return wrapper
