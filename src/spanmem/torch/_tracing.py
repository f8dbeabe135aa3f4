"""Refuses the tools that record a model's tensor operations, since a lookup is not one."""

from typing import NoReturn

import torch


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
