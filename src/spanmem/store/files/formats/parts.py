"""WholeGraph's part files: rows with no header, named ``{prefix}_part_{i}_of_{n}``."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.config import whole_number
from spanmem.context import resolve
from spanmem.errors import DamagedData
from spanmem.store.files.batching import row_bytes
from spanmem.store.files.formats import flat
from spanmem.store.files.formats.commit import on_disk, write_files
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import FileBackedTensor, PathName, Shape, SomeTensor
from spanmem.store.kernels.dtypes import as_dtype

Source = PathName | Sequence[PathName]


def _stem(prefix: PathName) -> Path:
    """What all the parts' paths start with. A prefix may end in a slash, which a path drops."""
    on_disk(prefix)
    return on_disk(f"{os.fspath(prefix)}_part_")


def _part(stem: Path, index: int, count: int) -> Path:
    return stem.with_name(f"{stem.name}{index}_of_{count}")


def _existing(stem: Path) -> dict[Path, int]:
    """Each part that is there, and the number of parts in its set."""
    pattern = re.compile(re.escape(stem.name) + r"[0-9]+_of_([1-9][0-9]*)")
    paths = sorted(stem.parent.iterdir()) if stem.parent.is_dir() else []
    return {path: int(found[1]) for path in paths if (found := pattern.fullmatch(path.name))}


def find(source: Source) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        return flat.path_list(source)
    stem = _stem(source)
    found = _existing(stem)
    if not (counts := sorted(set(found.values()))):
        if on_disk(source).is_file():
            return [on_disk(source)]
        raise FileNotFoundError(f"there are no files named {stem}I_of_N")
    if len(counts) > 1:
        raise ValueError(
            f"{source} has a set of {counts[0]} parts and one of {counts[1]}; remove the stale "
            "one, or give a list of the files"
        )
    for index in range(counts[0]):
        if (path := _part(stem, index, counts[0])) not in found:
            raise DamagedData(f"{path} is missing; copy it again, or write the parts again")
    return [_part(stem, index, counts[0]) for index in range(counts[0])]


def _describe(source: Source, dtype: np.dtype[Any], row_shape: Shape) -> list[FlatFile]:
    files, width = [], math.prod(row_shape) * dtype.itemsize
    for path in find(source):
        size = flat.size_of(path)
        rows = size // max(width, 1)
        if rows * width != size:
            raise DamagedData(
                f"{path} has {size:,} bytes, which are not whole rows of {width:,}; it is cut "
                f"off, or its rows are not {math.prod(row_shape):,} values of {dtype.name}"
            )
        files.append(FlatFile(path, (rows, *row_shape), dtype))
    return files


def load(
    make: Callable[..., SomeTensor],
    source: Source,
    dtype: Any,
    width: int | None,
    options: dict[str, Any],
) -> SomeTensor:
    def survey() -> list[FlatFile]:
        count = 0 if width is None else whole_number("width", width, 0)
        return _describe(source, as_dtype(dtype), (count,) if count else ())

    ctx = resolve(options.get("ctx"))
    files = check_consistent(ctx, survey, flat.fingerprint)
    return flat.load(make, files, dtype, options | {"ctx": ctx})


def matching_files(tensor: FileBackedTensor, source: Source) -> list[FlatFile]:
    """The files, which have just the tensor's rows."""
    tensor._settle()
    form = tensor.numpy_dtype, tuple(tensor.shape[1:])
    files = check_consistent(tensor.ctx, lambda: _describe(source, *form), flat.fingerprint)
    if row_bytes(tensor) and (rows := flat.joined_shape(files)[0]) != tensor.shape[0]:
        more = f" and {len(files) - 1:,} more" if files[1:] else ""
        raise ValueError(
            f"there are {rows:,} rows in {files[0].path}{more}, but the tensor has "
            f"{tensor.shape[0]:,}; check the files, or use from_parts to make a tensor that fits"
        )
    return files


def read(tensor: FileBackedTensor, source: Source) -> None:
    files = matching_files(tensor, source)
    if row_bytes(tensor):
        flat.fill(tensor, files)
    tensor._mark_restored()


def write(tensor: FileBackedTensor, prefix: PathName, overwrite: bool) -> None:
    tensor._settle()
    ctx = tensor.ctx
    stem = check_consistent(
        ctx, lambda: _stem(prefix).resolve(), lambda found: f"the output {found}"
    )

    def write_own(draft: Path) -> None:
        flat.write_rows(tensor, draft / _part(stem, ctx.rank, ctx.size).name)

    write_files(ctx, stem, overwrite, lambda: list(_existing(stem)), write_own)
