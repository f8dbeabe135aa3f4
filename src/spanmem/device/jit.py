"""Compiles CPU kernels, and loads them from Numba's cache without its compiler.

Before it loads anything, Numba imports all that it can compile, which costs each process a fifth
of a second. Compiled kernels need only its runtime. This relies on private parts of its cache.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _Cache(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except (AttributeError, TypeError, OSError):  # another version of Numba, or a lost file
            return super().load_overload(signature, context)


def jit(function: Callable[..., Any], **options: bool) -> Any:
    dispatcher = numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
    if type(getattr(dispatcher, "_cache", None)) is FunctionCache:
        dispatcher._cache.__class__ = _Cache
    return dispatcher
