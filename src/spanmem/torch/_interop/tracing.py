"""Keeps lookups from the tools that record tensor operations, which cannot see into a store."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch


def uncompiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function unseen by torch.compile, which breaks its graph there."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    return function(*args, **kwargs)


def refuse(tool: str) -> NoReturn:
    raise RuntimeError(
        f"{tool} cannot record a spanmem Embedding, whose rows lie outside torch; give it the rest "
        "of the model with the rows as an input, or load the state dict into a model that has a "
        "torch.nn.Embedding in its place"
    )


def check_not_recorded(ids: object) -> None:
    """Raise before a lookup has done anything."""
    if torch.jit.is_tracing():
        refuse("torch.jit.trace")
    if torch.compiler.is_exporting():
        refuse("torch.export")
    if isinstance(ids, torch.fx.Proxy):
        refuse("torch.fx")
