"""What reading and writing need of a store."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from spanmem.context import Context

Name = str | os.PathLike[str]
Rows = NDArray[Any]
Shape = tuple[int, ...]


class Store(Protocol):
    @property
    def _ctx(self) -> Context: ...

    @property
    def _dtype(self) -> np.dtype[Any]: ...

    @property
    def _notes(self) -> dict[str, Any]: ...

    def _settle(self) -> None: ...

    def _mark_restored(self) -> None: ...

    def close(self) -> None: ...


class Tensor(Store, Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def local_range(self) -> range: ...

    @property
    def _is_whole(self) -> bool: ...

    def scatter(self, ids: Any, rows: Any, /) -> None: ...

    def _export(self, start: int, stop: int, /) -> Rows: ...

    def _absorb(self, start: int, array: Rows, /) -> None: ...

    def _states(self) -> Mapping[str, "Tensor"]: ...

    def _add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "Tensor": ...


class Keyed(Store, Protocol):
    @property
    def width(self) -> int: ...

    def put(self, keys: Any, rows: Any, /) -> None: ...

    def _blocks(self) -> Iterator[tuple[Rows, dict[str, Rows]]]: ...

    def _put_columns(self, keys: Rows, columns: dict[str, Rows], /) -> None: ...

    def _clear(self) -> None: ...

    def _states(self) -> Mapping[str, "Keyed"]: ...

    def _add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "Keyed": ...


SomeTensor = TypeVar("SomeTensor", bound=Tensor)
SomeKeyed = TypeVar("SomeKeyed", bound=Keyed)
