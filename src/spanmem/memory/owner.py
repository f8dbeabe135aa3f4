"""What the classes that hold a rank's memory have in common."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import NoReturn, Protocol, Self, TypeVar

from spanmem.memory.reservation import refuse_pickling


class MemoryOwner:
    """Leaving its ``with`` block closes it, and it cannot be pickled."""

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
    """While it is being filled. The error's traceback would otherwise keep its memory."""
    try:
        yield value
    except BaseException:
        value.close()
        raise
