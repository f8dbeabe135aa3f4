"""The types that the readers and writers share, and what they need of a store.

The public stores import this package, so it knows them only by these protocols.
"""

import os
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from spanmem.context import Context
from spanmem.device.arrays import Array
from spanmem.store.backend.kv import KVBackend
from spanmem.store.kernels.dtypes import DType

PathName = str | os.PathLike[str]
HostRows = NDArray[Any]
Shape = tuple[int, ...]


class FileBackedStore(Protocol):
    """The members that `DistTensor` and `KVStore` share, and describe."""

    @property
    def ctx(self) -> Context: ...

    @property
    def numpy_dtype(self) -> DType: ...

    @property
    def notes(self) -> dict[str, Any]: ...

    def mark_restored(self) -> None: ...

    def close(self) -> None: ...


class FileBackedTensor(FileBackedStore, Protocol):
    """A `DistTensor`, or something that stands in for one."""

    @property
    def shape(self) -> Shape: ...

    @property
    def local_range(self) -> range: ...

    @property
    def is_whole(self) -> bool: ...

    def scatter(self, ids: Any, rows: Any, /) -> None: ...

    def flush(self) -> None: ...

    def read_local(self, start: int, stop: int, /) -> HostRows: ...

    def write_local(self, start: int, array: Array, /) -> None: ...

    def states(self) -> Mapping[str, "FileBackedTensor"]: ...

    def add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedTensor": ...


class FileBackedKV(FileBackedStore, Protocol):
    """A `KVStore`."""

    @property
    def backend(self) -> KVBackend: ...

    @property
    def column_name(self) -> str: ...

    @property
    def width(self) -> int: ...

    def put(self, keys: Any, rows: Any, /) -> None: ...

    def states(self) -> Mapping[str, "FileBackedKV"]: ...

    def add_state(self, name: str, dtype: Any, row_shape: Shape, /) -> "FileBackedKV": ...


SomeTensor = TypeVar("SomeTensor", bound=FileBackedTensor)
SomeKV = TypeVar("SomeKV", bound=FileBackedKV)
