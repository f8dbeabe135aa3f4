"""Keeps a forked process, such as a ``DataLoader``'s worker, from waiting for spanmem's own locks.

A child has only the thread that forked it. Waiting for the others before the fork could deadlock
with other libraries' hooks. So the child replaces the locks: with free ones where that is safe,
and otherwise with ones that raise.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar
from weakref import WeakKeyDictionary

_Owner = TypeVar("_Owner")
_Value = TypeVar("_Value")

LOADING = "loading CPU kernels, so it can load no more; make the same call once before the fork"
BOOKKEEPING = (
    "allocating or moving memory, so it cannot use tables; fork while no other thread uses them"
)
LEFT_BEHIND = "this call was under way when the process was forked, and goes on only in the parent"

_hooks: WeakKeyDictionary[Any, list[Callable[[Any], object]]] = WeakKeyDictionary()


def in_child(owner: _Owner, hook: Callable[[_Owner], object]) -> None:
    """Call ``hook(owner)`` in each forked process. This does not keep the owner alive."""
    _hooks.setdefault(owner, []).append(hook)


def renew(owner: object, lock_name: str = "_lock") -> None:
    """Give a child a free lock, where the state under it is sound even when half changed."""
    in_child(owner, lambda copy: setattr(copy, lock_name, threading.Lock()))


def guard(owner: object, activity: str, lock_name: str = "_lock") -> None:
    """Make a child raise when it asks for a lock that another thread had at the fork."""

    def replace_if_held(copy: object) -> None:
        lock = getattr(copy, lock_name)
        if isinstance(lock, _LostLock):  # An earlier fork replaced it.
            return
        if lock.acquire(blocking=False):
            lock.release()
        else:
            setattr(copy, lock_name, _LostLock(activity))

    in_child(owner, replace_if_held)


def forked_while(activity: str) -> RuntimeError:
    """Return the error for a child that needs what another thread was in the middle of."""
    return RuntimeError(f"this process was forked while another thread was {activity}")


class cached_property(Generic[_Value]):
    """``functools.cached_property``, without the lock that it has in Python 3.11."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, cls: type | None = None) -> _Value:
        value = self._compute(instance)
        vars(instance)[self._compute.__name__] = value
        return value


class _LostLock:
    """Stands in for a lock whose holder was left behind in the parent."""

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def acquire(self, *_: object) -> NoReturn:
        raise forked_while(self._activity)

    __enter__ = __exit__ = acquire


def _run_hooks() -> None:
    for owner, hooks in list(_hooks.items()):
        for hook in hooks:
            hook(owner)


os.register_at_fork(after_in_child=_run_hooks)
