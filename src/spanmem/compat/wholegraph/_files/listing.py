"""Names a tensor's part files, and finds what a list of binary or Parquet files holds."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.errors import DamagedData
from spanmem.io.listing.file_listing import find_files
from spanmem.io.parquet.metadata.footer import ParquetFooter, read_footer
from spanmem.store.files.formats import flat
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import PathName, Shape
from spanmem.store.kernels.dtypes import DType, as_dtype

FileList = PathName | Sequence[PathName]
_IS_PARQUET = {"binary": False, "bin": False, "raw": False, "parquet": True, "pq": True}


def get_part_file_name(prefix: PathName, part_id: int, part_count: int) -> str:
    """Return the name of the file of one rank's rows."""
    return f"{os.fspath(prefix)}_part_{part_id:d}_of_{part_count:d}"


def get_part_file_list(prefix: PathName, part_count: int) -> list[str]:
    """Return the names of the files of all ranks' rows, in order."""
    return [get_part_file_name(prefix, part, part_count) for part in range(part_count)]


def get_file_size(filename: PathName) -> int:
    """Return a file's size in bytes, or raise `ValueError` if it cannot be read."""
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


def inspect_files(
    ctx: Context,
    filelist: FileList,
    file_format: str,
    dtype: Any,
    width: int | None,
    *,
    expected_rows: int | None = None,
    expected_shape: Sequence[int] | None = None,
    strict_dtype: bool = False,
) -> RowFiles:
    """Find the rows in each file, and check them. All ranks call this together.

    A ``width`` of 0 means one dimension, and None means what the files have. With ``strict_dtype``,
    no value may be converted.
    """

    def inspect() -> RowFiles:
        names = [filelist] if isinstance(filelist, str | os.PathLike) else list(filelist)
        paths = flat.path_list(names)
        is_parquet = _is_parquet(paths, file_format)
        columns = _infer_width(paths[0], is_parquet, expected_shape) if width is None else width
        row_shape = (columns,) if whole_number("last_dim_size", columns, 0) else ()
        wanted = as_dtype(dtype)
        if is_parquet:
            files = [_parquet_file(path, row_shape, wanted, strict_dtype) for path in paths]
        else:
            files = [_binary_file(path, row_shape, wanted) for path in paths]
        found = RowFiles(files, is_parquet)
        if expected_rows is not None and expected_rows != found.shape[0]:
            raise ValueError(
                f"the files have {found.shape[0]} rows; expected_entry_count is {expected_rows}"
            )
        if expected_shape is not None and tuple(expected_shape) != found.shape:
            raise ValueError(
                f"the files' shape is {found.shape}; expected_shape is {tuple(expected_shape)}"
            )
        return found

    return check_consistent(ctx, inspect, lambda found: f"files of shape {found.shape}")


def _infer_width(path: Path, is_parquet: bool, expected_shape: Sequence[int] | None) -> int:
    """Return the width of a row when the caller gives none, or 0 for one dimension."""
    if not is_parquet:
        raise ValueError("binary files do not say how wide a row is; give last_dim_size")
    if expected_shape is not None:
        return expected_shape[1] if len(expected_shape) == 2 else 0
    columns = len(footer_of(path).schema)
    return 0 if columns == 1 else columns


def _is_parquet(paths: list[Path], file_format: str) -> bool:
    name = one_of("file_format", str(file_format).lower(), (*_IS_PARQUET, "auto"))
    for path in paths:
        if path.suffix.lower() in (".npy", ".pt", ".pth"):
            raise ValueError(f"{path} is neither bare rows nor Parquet; convert it to one of them")
    if name != "auto":
        return _IS_PARQUET[name]
    named_as_parquet = {path.suffix.lower() in (".parquet", ".pq") for path in paths}
    if len(named_as_parquet) > 1:
        raise ValueError("only some of the files are named as Parquet; give files of one format")
    return named_as_parquet.pop()


def _binary_file(path: Path, row_shape: Shape, dtype: DType) -> FlatFile:
    size = get_file_size(path)
    row_bytes = max(row_shape, default=1) * dtype.itemsize
    if size % row_bytes:
        raise ValueError(
            f"{path} has {size:,} bytes, which are not whole rows of {row_bytes:,}; check the "
            "dtype and the width"
        )
    return FlatFile(path, (size // row_bytes, *row_shape), dtype)


def footer_of(path: Path) -> ParquetFooter:
    """Return the checked footer of one Parquet file."""
    get_file_size(path)  # This raises the usual error for a file that cannot be read.
    try:
        return read_footer(find_files(path).files[0])
    except DamagedData as error:
        raise DamagedData(f"{error}; check file_format") from None


def _parquet_file(path: Path, row_shape: Shape, dtype: DType, strict_dtype: bool) -> FlatFile:
    footer = footer_of(path)
    schema = footer.schema
    width = max(row_shape, default=1)
    if len(schema) != width:
        raise ValueError(f"{path} has {len(schema)} columns, but rows need {width}")
    for field in schema:
        if not _is_plain_number(field.type):
            raise ValueError(
                f"column {field.name!r} of {path} is {field.type}; each must be of plain numbers"
            )
    stored_dtypes = {np.dtype(type.to_pandas_dtype()).name for type in schema.types}
    other_dtypes = sorted(stored_dtypes - {dtype.name})
    if other_dtypes:
        mismatch = f"{path} has {' and '.join(other_dtypes)} columns, not {dtype.name}"
        if strict_dtype:
            raise ValueError(f"{mismatch}; ask for that dtype, or drop fail_on_dtype_mismatch")
        warnings.warn(f"{mismatch}, so they are converted", stacklevel=2)
    return FlatFile(path, (sum(footer.rows), *row_shape), dtype)


def _is_plain_number(type: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)
    )
