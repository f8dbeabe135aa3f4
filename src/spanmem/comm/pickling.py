"""How users' values are pickled for another process."""

import io
import os
import pickle
import sys
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is getattr(sys.modules.get("ray"), "ObjectRef", None):
            # Only Ray's own pickler says who owns the object.
            return pickle.loads, (sys.modules["ray.cloudpickle"].dumps(value),)
        return super().reducer_override(value)


class PeerPickler(Pickler):
    """For another rank. If that runs the same script, it gets the script's classes as its own."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value is _in_script(value.__qualname__):
            return _class, (_script(), value.__qualname__, dumps(value))
        return super().reducer_override(value)


def dumps(value: object, pickler: type[Pickler] = Pickler) -> bytes:
    pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _script() -> str:
    return os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "")


def _in_script(name: str) -> type | None:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and found.__module__ == "__main__" else None


def _class(script: str, name: str, copy: bytes) -> Any:
    ours = _in_script(name) if script == _script() else None
    return pickle.loads(copy) if ours is None else ours
