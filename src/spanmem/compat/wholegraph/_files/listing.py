"""Lists of binary or Parquet files: their names, and what they hold."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.store.files.formats import flat
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import PathName, Shape
from spanmem.store.kernels.dtypes import DType, as_dtype

Names = PathName | Sequence[PathName]
_FORMATS = dict.fromkeys(("binary", "bin", "raw"), False) | dict.fromkeys(("parquet", "pq"), True)


def get_part_file_name(prefix: PathName, part_id: int, part_count: int) -> str:
    """The file of one rank's rows."""
    return f"{os.fspath(prefix)}_part_{part_id:d}_of_{part_count:d}"


def get_part_file_list(prefix: PathName, part_count: int) -> list[str]:
    """The files of all ranks' rows, in order."""
    return [get_part_file_name(prefix, part, part_count) for part in range(part_count)]


def get_file_size(filename: PathName) -> int:
    """In bytes. Raises `ValueError` if the file cannot be read."""
    try:
        return flat.size_of(Path(filename))
    except OSError as error:
        raise ValueError(f"cannot read {filename}: {error.strerror}; check the path") from None


@dataclass(frozen=True)
class RowFiles:
    """Files whose rows are joined in order. Each has the dtype that it is to be read as."""

    files: list[FlatFile]
    is_parquet: bool

    @property
    def shape(self) -> Shape:
        return flat.joined_shape(self.files)


def survey(
    ctx: Context,
    filelist: Names,
    file_format: str,
    dtype: Any,
    width: int | None,
    *,
    rows: int | None = None,
    shape: Sequence[int] | None = None,
    strict: bool = False,
) -> RowFiles:
    """All ranks call this. A ``width`` of 0 is one dimension, and None is what the files have.

    ``rows`` and ``shape`` are what the caller expects. If ``strict``, no value may be converted.
    """

    def look() -> RowFiles:
        several = [filelist] if isinstance(filelist, str | os.PathLike) else list(filelist)
        paths = flat.path_list(several)
        is_parquet, columns = _is_parquet(paths, file_format), width
        if columns is None and not is_parquet:
            raise ValueError("binary files do not say how wide a row is; give last_dim_size")
        if columns is None and shape is not None:
            columns = shape[1] if len(shape) == 2 else 0
        elif columns is None:
            count = len(_footer(paths[0]).schema.to_arrow_schema())
            columns = 0 if count == 1 else count
        row = (columns,) if whole_number("last_dim_size", columns, 0) else ()
        wanted = as_dtype(dtype)
        files = [
            _parquet_file(path, row, wanted, strict) if is_parquet else _raw_file(path, row, wanted)
            for path in paths
        ]
        found = RowFiles(files, is_parquet)
        if rows is not None and rows != found.shape[0]:
            raise ValueError(
                f"the files have {found.shape[0]} rows; expected_entry_count is {rows}"
            )
        if shape is not None and tuple(shape) != found.shape:
            raise ValueError(f"the files' shape is {found.shape}; expected_shape is {tuple(shape)}")
        return found

    return check_consistent(ctx, look, lambda found: f"files of shape {found.shape}")


def _is_parquet(paths: list[Path], file_format: str) -> bool:
    name = one_of("file_format", str(file_format).lower(), (*_FORMATS, "auto"))
    for path in paths:
        if path.suffix.lower() in (".npy", ".pt", ".pth"):
            raise ValueError(f"{path} is neither bare rows nor Parquet; convert it to one of them")
    if name != "auto":
        return _FORMATS[name]
    kinds = {path.suffix.lower() in (".parquet", ".pq") for path in paths}
    if len(kinds) > 1:
        raise ValueError("only some of the files are named as Parquet; give files of one format")
    return kinds.pop()


def _raw_file(path: Path, row: Shape, dtype: DType) -> FlatFile:
    size, width = get_file_size(path), max(row, default=1) * dtype.itemsize
    if size % width:
        raise ValueError(
            f"{path} has {size:,} bytes, which are not whole rows of {width:,}; check the dtype "
            "and the width"
        )
    return FlatFile(path, (size // width, *row), dtype)


def _footer(path: Path) -> Any:
    get_file_size(path)
    try:
        return pq.read_metadata(path)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{path} is not Parquet ({error}); check file_format") from None


def _parquet_file(path: Path, row: Shape, dtype: DType, strict: bool) -> FlatFile:
    footer, kinds = _footer(path), (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    schema = footer.schema.to_arrow_schema()
    if len(schema) != max(row, default=1):
        raise ValueError(f"{path} has {len(schema)} columns, but rows need {max(row, default=1)}")
    for field in schema:
        if not any(is_kind(field.type) for is_kind in kinds):
            raise ValueError(
                f"column {field.name!r} of {path} is {field.type}; each must be of plain numbers"
            )
    if others := {np.dtype(type.to_pandas_dtype()).name for type in schema.types} - {dtype.name}:
        words = f"{path} has {' and '.join(sorted(others))} columns, not {dtype.name}"
        if strict:
            raise ValueError(f"{words}; ask for that dtype, or drop fail_on_dtype_mismatch")
        warnings.warn(f"{words}, so they are converted", stacklevel=2)
    return FlatFile(path, (footer.num_rows, *row), dtype)
