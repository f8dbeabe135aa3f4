"""Lays out a kernel's arguments as the CUDA driver takes them."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Argument = int | tuple[Any, ...]
"""An address or a number, or a struct of those as a tuple. Structs may nest."""
Records = NDArray[Any]
"""A table of structs, as a NumPy array whose dtype comes from `dtype_of`."""
Record = Any
"""One row of such a table inside a CPU kernel, where its fields are attributes."""


def dtype_of(struct: Any) -> np.dtype[np.void]:
    """Return the dtype of a table of some struct, given as a named tuple of 64-bit words."""
    return np.dtype([(name, np.int64) for name in struct._fields])


class KernelParameters:
    """A launch's arguments as 64-bit words. The driver copies them when the launch is queued."""

    __slots__ = ("_pointers", "address", "words")

    def __init__(self, arguments: Sequence[Argument]) -> None:
        flat: list[int] = []
        starts = []
        for argument in arguments:
            starts.append(len(flat))
            if isinstance(argument, tuple):
                _append_fields(flat, argument)
            else:
                flat.append(argument)
        self.words = array("q", flat)
        """Every argument's words, in order. They may be changed in place between launches."""
        first_word = self.words.buffer_info()[0]
        self._pointers = array("q", [first_word + 8 * start for start in starts])
        self.address = self._pointers.buffer_info()[0]
        """The driver's ``kernelParams``, which is valid while this object lives."""


def words_of(struct: tuple[Any, ...]) -> list[int]:
    """Return the words of a struct, in which other structs may nest."""
    flat: list[int] = []
    _append_fields(flat, struct)
    return flat


def _append_fields(flat: list[int], struct: tuple[Any, ...]) -> None:
    for field in struct:
        if isinstance(field, tuple):
            _append_fields(flat, field)
        else:
            flat.append(field)
