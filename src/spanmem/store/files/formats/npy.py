"""Reads a tensor from NumPy's .npy files, and writes it to one."""

import io
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from spanmem.collectives.consistency import check_consistent
from spanmem.context import resolve
from spanmem.errors import DamagedData
from spanmem.store.files.batching import row_bytes
from spanmem.store.files.formats import flat
from spanmem.store.files.formats.casting import check_castable, constructor_dtype
from spanmem.store.files.formats.commit import disk_path, write_files
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor
from spanmem.store.kernels.dtypes import DType, as_dtype

_OPAQUE = np.dtype("V2")  # what NumPy saves bfloat16 as


def load(
    make_tensor: Callable[..., SomeTensor],
    paths: PathName | Sequence[PathName],
    dtype: Any,
    options: dict[str, Any],
) -> SomeTensor:
    """Make a tensor from .npy files, for `DistTensor.from_npy`."""
    ctx = resolve(options.get("ctx"))
    files, found_dtype = check_consistent(
        ctx, lambda: _read_headers(paths, dtype), lambda found: flat.fingerprint(found[0])
    )
    dtype = constructor_dtype(dtype, found_dtype)
    return flat.load(make_tensor, files, dtype, options | {"ctx": ctx})


def write(tensor: FileBackedTensor, path: PathName, overwrite: bool) -> None:
    """Write a tensor as one .npy file, into which each rank writes its own rows."""
    tensor.flush()
    ctx = tensor.ctx
    target = check_consistent(
        ctx, lambda: disk_path(path).resolve(), lambda found: f"the output {found}"
    )
    header = _header_for(tensor)
    offset = len(header) + tensor.local_range.start * row_bytes(tensor)

    def write_own(staging: Path) -> None:
        flat.write_rows(tensor, staging / target.name, offset, header if ctx.rank == 0 else b"")

    def find_existing() -> list[Path]:
        return [target] if target.exists() else []

    write_files(ctx, target, overwrite, find_existing, write_own, npy_format.MAGIC_PREFIX)


def _header_for(tensor: FileBackedTensor) -> bytes:
    fields = {"descr": tensor.numpy_dtype.str, "fortran_order": False, "shape": tuple(tensor.shape)}
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _read_headers(paths: PathName | Sequence[PathName], dtype: Any) -> tuple[list[FlatFile], DType]:
    """Return the files, once they are known to fit together, and the tensor's dtype."""
    wanted = None if dtype is None else as_dtype(dtype)
    files = [_read_header(path, wanted) for path in flat.path_list(paths)]
    first = files[0]
    for file in files:
        if file.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{first.path} has shape {first.shape}, but {file.path} has {file.shape}; only "
                "the numbers of rows may differ"
            )
        if wanted is not None:
            check_castable(file.dtype, wanted, str(file.path))
        elif file.dtype.name != first.dtype.name:
            raise TypeError(
                f"{first.path} has {first.dtype.name}, but {file.path} has {file.dtype.name}; "
                "give the dtype to convert both to"
            )
    return files, as_dtype(first.dtype.name) if wanted is None else wanted


def _read_header(path: Path, wanted: DType | None) -> FlatFile:
    with path.open("rb") as file:
        try:
            major, minor = npy_format.read_magic(file)
            if major == 1:
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
            elif major in (2, 3):
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            raise DamagedData(f"{path} is cut off, damaged or not a .npy file ({error})") from None
        offset = file.tell()
        size = os.fstat(file.fileno()).st_size

    if major not in (1, 2, 3):
        raise ValueError(f"{path} has .npy version {major}.{minor}; save it with version 1, 2 or 3")
    if dtype == _OPAQUE:
        if wanted is None or wanted.name != "bfloat16":
            raise TypeError(f"{path} has no dtype; if it holds bfloat16, give dtype='bfloat16'")
        dtype = wanted
    elif dtype.kind not in "biufc":
        raise TypeError(f"{path} has dtype {dtype}; a tensor holds numbers or booleans")
    if not shape:
        raise ValueError(f"{path} holds a single value; a tensor has at least one dimension")
    expected = offset + math.prod(shape) * dtype.itemsize
    if size != expected or min(shape) < 0:
        raise DamagedData(
            f"{path} has {size:,} bytes, but its shape {shape} of {dtype.name} takes {expected:,}"
        )
    return FlatFile(path, shape=shape, dtype=dtype, offset=offset, fortran_order=fortran_order)
