"""Lays out a kernel's arguments as the CUDA driver takes them."""

from array import array
from collections.abc import Sequence
from typing import Any

Argument = int | tuple[Any, ...]
"""An address or a number, or a struct of those as a tuple. Structs may nest."""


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
