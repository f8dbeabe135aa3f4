"""Makes a forked process raise where it would wait for a compiling thread that it does not have.

Waiting for that thread before the fork can deadlock with other libraries' hooks. The locks are
private to Numba, llvmlite and importlib; one that cannot be found is left alone.
"""

import contextlib
import importlib._bootstrap
import os
import sys
import threading
from typing import Any, NoReturn

_KERNEL_PACKAGES = "spanmem", "numba", "llvmlite"


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "this process was forked while another thread was loading CPU kernels, so it can load no "
        "more; make the same call once before the fork"
    )


class _Stranded:
    acquire = __enter__ = __exit__ = _refuse


def _disarm(holder: Any) -> None:
    if holder._lock.acquire(blocking=False):
        holder._lock.release()
    else:
        holder._lock = _Stranded()


def _in_child() -> None:
    with contextlib.suppress(KeyError, AttributeError):
        _disarm(sys.modules["numba.core.compiler_lock"].global_compiler_lock)
    with contextlib.suppress(KeyError, AttributeError):
        _disarm(sys.modules["llvmlite.binding.ffi"].lib._lock)
    with contextlib.suppress(AttributeError):
        for name, reference in list(importlib._bootstrap._module_locks.items()):  # type: ignore[attr-defined]
            ours = name.partition(".")[0] in _KERNEL_PACKAGES
            if ours and (lock := reference()) and lock.owner not in (None, threading.get_ident()):
                lock.acquire = _refuse


os.register_at_fork(after_in_child=_in_child)
