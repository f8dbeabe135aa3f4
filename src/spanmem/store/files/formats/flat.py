"""Files that hold an array's bytes in one run, as .npy files and WholeGraph's parts do."""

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
from spanmem.store.files.checkpoints.checksums import bytes_of, read_into
from spanmem.store.files.formats.casting import cast
from spanmem.store.files.formats.commit import on_disk
from spanmem.store.files.types import FileBackedTensor, HostRows, PathName, Shape, SomeTensor


@dataclass(frozen=True)
class FlatFile:
    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    offset: int = 0
    fortran_order: bool = False

    def read(self, file: BinaryIO, start: int, stop: int) -> HostRows:
        rows, *row_shape = self.shape
        width, size, label = math.prod(row_shape), self.dtype.itemsize, str(self.path)
        if not self.fortran_order:
            found = np.empty((stop - start, *row_shape), self.dtype)
            read_into(file, self.offset + start * width * size, found, label)
            return found
        found = np.empty((width, stop - start), self.dtype)
        for column, run in enumerate(found):
            read_into(file, self.offset + (column * rows + start) * size, run, label)
        return found.reshape(*reversed(row_shape), stop - start).T


def path_list(paths: PathName | Sequence[PathName]) -> list[Path]:
    several = paths if isinstance(paths, list | tuple) else [paths]
    if not several:
        raise ValueError("the list of paths is empty; name at least one file")
    return [on_disk(path) for path in several]  # type: ignore[arg-type]


def size_of(path: Path) -> int:
    """Raises unless the file can be read."""
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size


def joined_shape(files: Sequence[FlatFile]) -> Shape:
    return sum(file.shape[0] for file in files), *files[0].shape[1:]


def fingerprint(files: Sequence[FlatFile]) -> str:
    digest = xxh3_64_hexdigest(repr([(f.path.name, f.shape, f.dtype) for f in files]).encode())
    return f"{joined_shape(files)[0]:,} rows from {files[0].path.name} ({digest[:8]})"


def load(
    make: Callable[..., SomeTensor], files: Sequence[FlatFile], dtype: Any, options: dict[str, Any]
) -> SomeTensor:
    with closed_on_error(make(joined_shape(files), dtype, **options)) as tensor:
        fill(tensor, files)
    tensor._mark_restored()
    return tensor


def fill(tensor: FileBackedTensor, files: Sequence[FlatFile]) -> None:
    """All ranks call this, and each reads its own rows."""
    ctx, own = tensor.ctx, tensor.local_range
    starts = [0, *accumulate(file.shape[0] for file in files)]
    itemsize = max(tensor.numpy_dtype.itemsize, *(file.dtype.itemsize for file in files))

    def read() -> None:
        with reserve_batch(ctx, math.prod(tensor.shape[1:]) * itemsize, copies=3) as step:
            for index, first, last in overlapping_parts(starts, own.start, own.stop):
                source = files[index]
                with ctx.runtime.recorder.phase("read"), source.path.open("rb", 0) as file:
                    for start, stop in split_rows(range(first, last), step):
                        rows = cast(
                            source.read(file, start, stop), tensor.numpy_dtype, str(source.path)
                        )
                        tensor.write_local(starts[index] + start, rows)

    with collective_write(tensor):
        on_all_ranks(ctx, read)


def write_rows(tensor: FileBackedTensor, path: Path, offset: int = 0, header: bytes = b"") -> None:
    """This rank's rows, durably. Other ranks may be writing elsewhere in the file."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(header)
        file.seek(offset)
        for_each_local_batch(tensor, lambda rows: file.write(bytes_of(rows).data))
        file.flush()
        os.fsync(file.fileno())
