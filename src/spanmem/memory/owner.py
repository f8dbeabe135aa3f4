"""The base of the public classes that own a rank's memory."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import NoReturn, Protocol, Self, TypeVar

from spanmem.memory.reservation import refuse_pickling


class MemoryOwner:
    """An object that its ``with`` block closes, and that cannot be pickled."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


class Closable(Protocol):
    def close(self) -> None: ...


_Closable = TypeVar("_Closable", bound=Closable)


@contextlib.contextmanager
def closed_on_error(value: _Closable) -> Iterator[_Closable]:
    """Close a value if the block that fills it raises. The traceback would keep its memory."""
    try:
        yield value
    except BaseException:
        value.close()
        raise
