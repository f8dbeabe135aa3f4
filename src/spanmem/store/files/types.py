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
    def _notes(self) -> dict[str, Any]: ...

    def _settle(self) -> None: ...

    def _mark_restored(self) -> None: ...

    def close(self) -> None: ...


class FileBackedTensor(FileBackedStore, Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def local_range(self) -> range: ...

    @property
    def _is_whole(self) -> bool: ...

    def scatter(self, ids: Any, rows: Any, /) -> None: ...

    def _export(self, start: int, stop: int, /) -> HostRows: ...

    def _absorb(self, start: int, array: HostRows, /) -> None: ...

    def _states(self) -> Mapping[str, "FileBackedTensor"]: ...

    def _add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedTensor": ...


class FileBackedKV(FileBackedStore, Protocol):
    @property
    def width(self) -> int: ...

    def put(self, keys: Any, rows: Any, /) -> None: ...

    def _blocks(self) -> Iterator[tuple[HostRows, dict[str, HostRows]]]: ...

    def _put_columns(self, keys: HostRows, columns: dict[str, HostRows], /) -> None: ...

    def _clear(self) -> None: ...

    def _states(self) -> Mapping[str, "FileBackedKV"]: ...

    def _add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedKV": ...


SomeTensor = TypeVar("SomeTensor", bound=FileBackedTensor)
SomeKeyed = TypeVar("SomeKeyed", bound=FileBackedKV)
