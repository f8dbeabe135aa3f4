"""Keeps the embeddings' stand-in parameters out of torch's optimizers and out of DDP.

Both take all of ``model.parameters()``, and neither has a hook to decline one. A dense optimizer
that held a stand-in would clear the rows' gradients before their own step, would have them unscaled
twice, and could not load a state that was saved without it. DDP would wait for its gradient in
every step. So the first embedding wraps one method of each. For a model with no embedding, the
wrappers change nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from spanmem.torch._placeholder import PlaceholderParameter


@functools.cache
def exclude_stand_ins() -> None:
    optimizer, ddp = torch.optim.Optimizer, DistributedDataParallel
    optimizer.add_param_group = _without_stand_ins(optimizer.add_param_group)
    ddp.__init__ = _ignoring_stand_ins(ddp.__init__)


def check_shared_by_torchs_ranks(stand_in: PlaceholderParameter) -> None:
    """Raise if torch has several processes that spanmem does not know of, as after ``mp.spawn``."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    processes = torch.distributed.get_world_size()
    if processes > 1 and stand_in.gradient.store.ctx.comm_runtime.world.size == 1:
        raise RuntimeError(
            f"torch.distributed has {processes} processes, but each would train a spanmem "
            "Embedding of its own; start them with torchrun, and make it inside `with sm.init():`"
        )


def _without_stand_ins(add_param_group: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(add_param_group)
    def wrapper(self: Any, param_group: Any) -> None:
        is_dense = not getattr(self, "_trains_rows", False)
        if is_dense and isinstance(param_group, dict) and "params" in param_group:
            param_group["params"] = _dense_only(param_group["params"])
        add_param_group(self, param_group)

    return wrapper


def _dense_only(params: Any) -> Any:
    if isinstance(params, set):
        return params  # for torch to refuse
    given = [params] if isinstance(params, torch.Tensor) else list(params)
    unnamed = [each[1] if isinstance(each, tuple) else each for each in given]
    pairs = zip(given, unnamed, strict=True)
    return [each for each, parameter in pairs if not isinstance(parameter, PlaceholderParameter)]


def _ignoring_stand_ins(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        parameters = dict(module.named_parameters(remove_duplicate=False))
        stand_ins = {
            name: p for name, p in parameters.items() if isinstance(p, PlaceholderParameter)
        }
        for stand_in in stand_ins.values():
            if stand_in.requires_grad:
                check_shared_by_torchs_ranks(stand_in)
        # DDP refuses a model with nothing to train, so it keeps the stand-ins of such a one.
        has_dense = any(p.requires_grad for name, p in parameters.items() if name not in stand_ins)
        if stand_ins and has_dense:
            # A private name of torch's. The test of an unused embedding fails if it changes.
            ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
            module._ddp_params_and_buffers_to_ignore = {*ignored, *stand_ins}
        init(self, module, *args, **kwargs)

    return wrapper
