"""Reads and writes files that hold an array's bytes in one run, as .npy files and parts do."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_64_hexdigest

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.row_ranges import overlapping_parts, split_rows
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.batching import collective_write, for_each_local_batch, reserve_batch
from spanmem.store.files.formats.casting import cast
from spanmem.store.files.formats.commit import disk_path
from spanmem.store.files.raw_bytes import bytes_of, read_exactly
from spanmem.store.files.types import FileBackedTensor, HostRows, PathName, Shape, SomeTensor
from spanmem.store.kernels.dtypes import DType


@dataclass(frozen=True)
class FlatFile:
    """A file whose array starts ``offset`` bytes in."""

    path: Path
    shape: Shape
    dtype: DType
    offset: int = 0
    fortran_order: bool = False

    def read(self, file: BinaryIO, start: int, stop: int) -> HostRows:
        """Return the rows from ``start`` to ``stop``, given the open file."""
        file_rows, *row_shape = self.shape
        values_per_row = math.prod(row_shape)
        itemsize = self.dtype.itemsize
        label = str(self.path)
        if not self.fortran_order:
            rows = np.empty((stop - start, *row_shape), self.dtype)
            read_exactly(file, self.offset + start * values_per_row * itemsize, rows, label)
            return rows
        columns = np.empty((values_per_row, stop - start), self.dtype)
        for index, column in enumerate(columns):
            read_exactly(file, self.offset + (index * file_rows + start) * itemsize, column, label)
        return columns.reshape(*reversed(row_shape), stop - start).T


def path_list(paths: PathName | Sequence[PathName]) -> list[Path]:
    """Return one path, or a list or tuple of them, as a list of paths on a disk."""
    several: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not several:
        raise ValueError("the list of paths is empty; name at least one file")
    return [disk_path(path) for path in several]


def size_of(path: Path) -> int:
    """Return a file's size, or raise if it cannot be read."""
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size


def joined_shape(files: Sequence[FlatFile]) -> Shape:
    """Return the shape of the files' rows, one file after another."""
    return sum(file.shape[0] for file in files), *files[0].shape[1:]


def fingerprint(files: Sequence[FlatFile]) -> str:
    """Describe the files, so that ranks can check that they have the same ones."""
    summary = [(file.path.name, file.shape, file.dtype) for file in files]
    digest = xxh3_64_hexdigest(repr(summary).encode())
    return f"{joined_shape(files)[0]:,} rows from {files[0].path.name} ({digest[:8]})"


def load(
    make_tensor: Callable[..., SomeTensor],
    files: Sequence[FlatFile],
    dtype: Any,
    options: dict[str, Any],
) -> SomeTensor:
    """Make a tensor of the files' rows. All ranks call this together."""
    tensor = make_tensor(joined_shape(files), dtype, **options)
    with closed_on_error(tensor):
        fill(tensor, files)
    tensor.mark_restored()
    return tensor


def fill(tensor: FileBackedTensor, files: Sequence[FlatFile]) -> None:
    """Read the files into a tensor. All ranks call this, and each reads its own rows."""
    ctx = tensor.ctx
    own = tensor.local_range
    dtype = tensor.numpy_dtype
    file_starts = [0, *accumulate(file.shape[0] for file in files)]
    itemsize = max(dtype.itemsize, *(file.dtype.itemsize for file in files))

    def read_own_rows() -> None:
        with reserve_batch(ctx, math.prod(tensor.shape[1:]) * itemsize, copies=3) as batch_rows:
            for index, first, last in overlapping_parts(file_starts, own.start, own.stop):
                source = files[index]
                with ctx.runtime.recorder.phase("read"), source.path.open("rb", 0) as file:
                    for start, stop in split_rows(range(first, last), batch_rows):
                        rows = cast(source.read(file, start, stop), dtype, str(source.path))
                        tensor.write_local(file_starts[index] + start, rows)

    with collective_write(tensor):
        on_all_ranks(ctx, read_own_rows)


def write_rows(tensor: FileBackedTensor, path: Path, offset: int = 0, header: bytes = b"") -> None:
    """Write this rank's rows at ``offset``, and sync. Other ranks may write elsewhere in it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(header)
        file.seek(offset)
        for_each_local_batch(tensor, lambda rows: file.write(bytes_of(rows).data))
        file.flush()
        os.fsync(file.fileno())
