"""The one way to pickle a value for another process, with chosen objects set aside by reference.

A caller that keeps large objects out of the pickle gives `dumps` a *reducer*, which stores such an
object somewhere of its own and returns ``by_reference(key)``. `loads` then calls ``resolve(key)``
wherever the object was::

    def set_aside(value):
        if not isinstance(value, Buffer):
            return None
        buffers.append(value)
        return by_reference(len(buffers) - 1)

    copy = loads(dumps(original, set_aside), buffers.__getitem__)
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import cloudpickle

Reduced = tuple[Any, ...]
"""What ``__reduce__`` returns: a function that rebuilds an object, its arguments, and so on."""
ObjectReducer = Callable[[Any], Reduced | None]
"""Says how to pickle an object, or returns None to have it pickled as usual.

It is called once for each distinct object, but not for numbers, text, bytes or built-in containers.
"""

_resolver: ContextVar[Callable[..., Any]] = ContextVar("spanmem pickle resolver")


def by_reference(*key: object) -> Reduced:
    """Return, from a reducer, to have `loads` replace the object with ``resolve(*key)``."""
    return _resolve, key


def dumps(
    value: object,
    reducer: ObjectReducer | None = None,
    *,
    keep_in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
    share_script_classes: bool = False,
) -> bytes:
    """Pickle anything that cloudpickle can, trying ``reducer`` first on each object.

    ``keep_in_band`` is pickle's ``buffer_callback``: it sees the memory that NumPy, Arrow and
    pandas export, and returns False for what it sets aside. With ``share_script_classes``, a
    process that runs the same script gets the script's classes as its own, rather than copies.
    """
    file = io.BytesIO()
    _Pickler(file, reducer, keep_in_band, share_script_classes).dump(value)
    return file.getvalue()


def loads(pickled: Any, resolve: Callable[..., Any], out_of_band: Iterable[Any] = ()) -> Any:
    """Unpickle bytes-like data from `dumps`.

    ``out_of_band`` has the memory that ``keep_in_band`` set aside, in the same order.
    """
    token = _resolver.set(resolve)
    try:
        return pickle.loads(pickled, buffers=out_of_band)
    finally:
        _resolver.reset(token)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        reducer: ObjectReducer | None,
        keep_in_band: Callable[[pickle.PickleBuffer], bool] | None,
        share_script_classes: bool,
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, keep_in_band)
        self._reducer = reducer
        self._share_script_classes = share_script_classes

    def reducer_override(self, value: Any) -> Any:
        if self._reducer and (reduced := self._reducer(value)):
            return reduced
        if self._share_script_classes and _is_script_class(value):
            return _load_script_class, (_script_name(), value.__qualname__, dumps(value))
        if type(value) is getattr(sys.modules.get("ray"), "ObjectRef", None):
            # Only Ray's own pickler says who owns the object.
            return pickle.loads, (sys.modules["ray.cloudpickle"].dumps(value),)
        return super().reducer_override(value)


def _resolve(*key: object) -> Any:
    resolve = _resolver.get(None)
    if resolve is None:
        raise TypeError("this pickle refers to objects outside it, so only spanmem can read it")
    return resolve(*key)


def _script_name() -> str:
    return os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "")


def _is_script_class(value: object) -> bool:
    return isinstance(value, type) and value is _find_script_class(value.__qualname__)


def _find_script_class(qualified_name: str) -> type | None:
    found: Any = sys.modules["__main__"]
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and found.__module__ == "__main__" else None


def _load_script_class(script_name: str, qualified_name: str, pickled_copy: bytes) -> Any:
    """Return this process's own class if it runs the same script, and otherwise the copy."""
    own = _find_script_class(qualified_name) if script_name == _script_name() else None
    return pickle.loads(pickled_copy) if own is None else own
