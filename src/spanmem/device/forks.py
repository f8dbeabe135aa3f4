"""Keeps a forked process from waiting for a thread that it does not have.

Waiting for that thread before the fork can deadlock with other libraries' hooks. So the child
replaces the locks: with free ones where that is safe, and else with ones that raise.
"""

import contextlib
import functools
import importlib._bootstrap
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

_Holder = TypeVar("_Holder")
_Value = TypeVar("_Value")

_KERNEL_PACKAGES = "spanmem", "numba", "llvmlite"
LOADING = "loading CPU kernels, so it can load no more; make the same call once before the fork"
BOOKKEEPING = (
    "allocating or moving memory, so it cannot use tables; fork while no other thread uses them"
)
LEFT_BEHIND = "this call was under way when the process was forked, and goes on only in the parent"
_repairs: WeakKeyDictionary[Any, list[Callable[[Any], object]]] = WeakKeyDictionary()


def in_child(holder: _Holder, repair: Callable[[_Holder], object]) -> None:
    """Call ``repair(holder)`` in each forked process. This does not keep the holder alive."""
    _repairs.setdefault(holder, []).append(repair)


def renew(holder: object, name: str = "_lock") -> None:
    """For a lock over what is sound even when half changed: the child gets a free one."""
    in_child(holder, lambda found: setattr(found, name, threading.Lock()))


def guard(holder: object, doing: str) -> None:
    """For any other ``_lock``: if a thread had it at the fork, the child raises when it asks."""
    in_child(holder, lambda found: _strand(found, doing))


class cached_property(functools.cached_property[_Value]):
    """Without the one lock that Python 3.11 keeps for all of a class's objects."""

    lock = property(lambda _: contextlib.nullcontext(), lambda _, lock: None)


class _Stranded:
    def __init__(self, doing: str) -> None:
        self._doing = doing

    def acquire(self, *_: object) -> NoReturn:
        raise RuntimeError(f"this process was forked while another thread was {self._doing}")

    __enter__ = __exit__ = acquire


def _strand(holder: Any, doing: str) -> None:
    if isinstance(holder._lock, _Stranded):  # by an earlier fork
        return
    if holder._lock.acquire(blocking=False):
        holder._lock.release()
    else:
        holder._lock = _Stranded(doing)


def _strand_compilers() -> None:
    """The locks are private to Numba, llvmlite and importlib. One that is not found is left."""
    with contextlib.suppress(KeyError, AttributeError):
        _strand(sys.modules["numba.core.compiler_lock"].global_compiler_lock, LOADING)
    with contextlib.suppress(KeyError, AttributeError):
        _strand(sys.modules["llvmlite.binding.ffi"].lib._lock, LOADING)
    with contextlib.suppress(AttributeError):
        for name, reference in list(importlib._bootstrap._module_locks.items()):  # type: ignore[attr-defined]
            ours = name.partition(".")[0] in _KERNEL_PACKAGES
            if ours and (lock := reference()) and lock.owner not in (None, threading.get_ident()):
                lock.acquire = _Stranded(LOADING).acquire


def _repair_all() -> None:
    _strand_compilers()
    for holder, repairs in list(_repairs.items()):
        for repair in repairs:
            repair(holder)


os.register_at_fork(after_in_child=_repair_all)
