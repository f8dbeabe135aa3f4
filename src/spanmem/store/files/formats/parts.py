"""Reads and writes WholeGraph's part files: rows with no header, in ``{prefix}_part_{i}_of_{n}``.

All ranks call the public functions together.
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spanmem.collectives.consistency import check_consistent
from spanmem.config import whole_number
from spanmem.context import resolve
from spanmem.errors import DamagedData
from spanmem.store.files.batching import row_bytes
from spanmem.store.files.formats import flat
from spanmem.store.files.formats.commit import disk_path, write_files
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import FileBackedTensor, PathName, Shape, SomeTensor
from spanmem.store.kernels.dtypes import DType, as_dtype

PrefixOrFiles = PathName | Sequence[PathName]


def load(
    make_tensor: Callable[..., SomeTensor],
    source: PrefixOrFiles,
    dtype: Any,
    width: int | None,
    options: dict[str, Any],
) -> SomeTensor:
    """Make a tensor from raw part files, for `DistTensor.from_parts`."""

    def describe_files() -> list[FlatFile]:
        values_per_row = 0 if width is None else whole_number("width", width, 0)
        row_shape = (values_per_row,) if values_per_row else ()
        return _describe_files(source, as_dtype(dtype), row_shape)

    ctx = resolve(options.get("ctx"))
    files = check_consistent(ctx, describe_files, flat.fingerprint)
    return flat.load(make_tensor, files, dtype, options | {"ctx": ctx})


def matching_files(tensor: FileBackedTensor, source: PrefixOrFiles) -> list[FlatFile]:
    """Return the files, or raise unless they have exactly as many rows as the tensor."""
    tensor.flush()

    def describe_files() -> list[FlatFile]:
        return _describe_files(source, tensor.numpy_dtype, tuple(tensor.shape[1:]))

    files = check_consistent(tensor.ctx, describe_files, flat.fingerprint)
    rows = flat.joined_shape(files)[0]
    if row_bytes(tensor) and rows != tensor.shape[0]:
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        raise ValueError(
            f"there are {rows:,} rows in {files[0].path}{more}, but the tensor has "
            f"{tensor.shape[0]:,}; check the files, or use from_parts to make a tensor that fits"
        )
    return files


def read(tensor: FileBackedTensor, source: PrefixOrFiles) -> None:
    """Fill an existing tensor from raw part files, for `DistTensor.read_parts`."""
    files = matching_files(tensor, source)
    if row_bytes(tensor):
        flat.fill(tensor, files)
    tensor.mark_restored()


def write(tensor: FileBackedTensor, prefix: PathName, overwrite: bool) -> None:
    """Write a tensor as raw part files, for `DistTensor.to_parts`."""
    tensor.flush()
    ctx = tensor.ctx
    stem = check_consistent(
        ctx, lambda: _stem(prefix).resolve(), lambda found: f"the output {found}"
    )

    def write_own(staging: Path) -> None:
        flat.write_rows(tensor, staging / _part_path(stem, ctx.rank, ctx.size).name)

    write_files(ctx, stem, overwrite, lambda: list(_existing_parts(stem)), write_own)


def _stem(prefix: PathName) -> Path:
    """Return what all the parts' paths start with."""
    disk_path(prefix)  # to check it
    # The suffix is added to the text, since a Path would drop a slash at the prefix's end.
    return disk_path(f"{os.fspath(prefix)}_part_")


def _part_path(stem: Path, index: int, count: int) -> Path:
    return stem.with_name(f"{stem.name}{index}_of_{count}")


def _existing_parts(stem: Path) -> dict[Path, int]:
    """Return each part that is there, with the number of parts in its set."""
    if not stem.parent.is_dir():
        return {}
    pattern = re.compile(re.escape(stem.name) + r"[0-9]+_of_([1-9][0-9]*)")
    parts = {}
    for path in sorted(stem.parent.iterdir()):
        match = pattern.fullmatch(path.name)
        if match:
            parts[path] = int(match[1])
    return parts


def _find_files(source: PrefixOrFiles) -> list[Path]:
    """Return the files of a list, the one complete set of parts of a prefix, or a lone file."""
    if not isinstance(source, str | os.PathLike):
        return flat.path_list(source)
    stem = _stem(source)
    existing = _existing_parts(stem)
    counts = sorted(set(existing.values()))
    if not counts:
        if disk_path(source).is_file():
            return [disk_path(source)]
        raise FileNotFoundError(f"there are no files named {stem}I_of_N")
    if len(counts) > 1:
        raise ValueError(
            f"{source} has a set of {counts[0]} parts and one of {counts[1]}; remove the stale "
            "one, or give a list of the files"
        )
    paths = []
    for index in range(counts[0]):
        path = _part_path(stem, index, counts[0])
        if path not in existing:
            raise DamagedData(f"{path} is missing; copy it again, or write the parts again")
        paths.append(path)
    return paths


def _describe_files(source: PrefixOrFiles, dtype: DType, row_shape: Shape) -> list[FlatFile]:
    width = math.prod(row_shape) * dtype.itemsize
    files = []
    for path in _find_files(source):
        size = flat.size_of(path)
        rows = size // max(width, 1)
        if rows * width != size:
            raise DamagedData(
                f"{path} has {size:,} bytes, which are not whole rows of {width:,}; it is cut "
                f"off, or its rows are not {math.prod(row_shape):,} values of {dtype.name}"
            )
        files.append(FlatFile(path, shape=(rows, *row_shape), dtype=dtype))
    return files
