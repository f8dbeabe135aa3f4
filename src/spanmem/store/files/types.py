"""What reading and writing need of a store."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from spanmem.context import Context

PathName = str | os.PathLike[str]
HostRows = NDArray[Any]
Shape = tuple[int, ...]


class FileBackedStore(Protocol):
    @property
    def ctx(self) -> Context: ...

    @property
    def numpy_dtype(self) -> np.dtype[Any]: ...

    @property
    def notes(self) -> dict[str, Any]: ...

    def _settle(self) -> None: ...

    def _mark_restored(self) -> None: ...

    def close(self) -> None: ...


class FileBackedTensor(FileBackedStore, Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def local_range(self) -> range: ...

    @property
    def is_whole(self) -> bool: ...

    def scatter(self, ids: Any, rows: Any, /) -> None: ...

    def read_local(self, start: int, stop: int, /) -> HostRows: ...

    def write_local(self, start: int, array: HostRows, /) -> None: ...

    def states(self) -> Mapping[str, "FileBackedTensor"]: ...

    def add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedTensor": ...


class FileBackedKV(FileBackedStore, Protocol):
    @property
    def width(self) -> int: ...

    def put(self, keys: Any, rows: Any, /) -> None: ...

    def _blocks(self) -> Iterator[tuple[HostRows, dict[str, HostRows]]]: ...

    def _put_columns(self, keys: HostRows, columns: dict[str, HostRows], /) -> None: ...

    def _clear(self) -> None: ...

    def states(self) -> Mapping[str, "FileBackedKV"]: ...

    def add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedKV": ...


SomeTensor = TypeVar("SomeTensor", bound=FileBackedTensor)
SomeKeyed = TypeVar("SomeKeyed", bound=FileBackedKV)
