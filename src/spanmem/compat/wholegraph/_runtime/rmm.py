"""The switch that makes new tensors take their memory from RMM."""

import contextlib
from collections.abc import Iterator

from spanmem.context import Context
from spanmem.store.placement.sharded import MAPPED_LAYOUTS

_is_enabled = False


def set_rmm_enabled(enabled: bool) -> None:
    """Choose whether later distributed and hierarchy tensors on the GPU use RMM.

    They take their memory from its current resource.
    """
    global _is_enabled
    _is_enabled = bool(enabled)


def is_rmm_enabled() -> bool:
    """Return what `set_rmm_enabled` was last given."""
    return _is_enabled


@contextlib.contextmanager
def rmm_setting_applied(ctx: Context, layout: str) -> Iterator[None]:
    """Apply the switch while a tensor or its state is made. Mapped layouts never use RMM."""
    before = ctx.memory.rmm
    ctx.memory.rmm = (_is_enabled or before) and layout not in MAPPED_LAYOUTS
    try:
        yield
    finally:
        ctx.memory.rmm = before
