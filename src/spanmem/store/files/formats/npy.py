"""NumPy's .npy files."""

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
from spanmem.store.files.formats.casting import as_given, check_castable
from spanmem.store.files.formats.commit import on_disk, write_files
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor
from spanmem.store.kernels.dtypes import as_dtype

_OPAQUE = np.dtype("V2")  # what NumPy saves bfloat16 as


def describe(path: Path, wanted: np.dtype[Any] | None) -> FlatFile:
    with path.open("rb") as file:
        try:
            major, minor = npy_format.read_magic(file)
            if major == 1:
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
            elif major in (2, 3):
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        except (ValueError, TypeError, SyntaxError, TokenError) as error:
            raise DamagedData(f"{path} is cut off, damaged or not a .npy file ({error})") from None
        offset, size = file.tell(), os.fstat(file.fileno()).st_size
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
    if size != (expected := offset + math.prod(shape) * dtype.itemsize) or min(shape) < 0:
        raise DamagedData(
            f"{path} has {size:,} bytes, but its shape {shape} of {dtype.name} takes {expected:,}"
        )
    return FlatFile(path, shape, dtype, offset, fortran_order)


def _survey(
    paths: PathName | Sequence[PathName], dtype: Any
) -> tuple[list[FlatFile], np.dtype[Any]]:
    wanted = None if dtype is None else as_dtype(dtype)
    files = [describe(path, wanted) for path in flat.path_list(paths)]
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


def load(
    make: Callable[..., SomeTensor],
    paths: PathName | Sequence[PathName],
    dtype: Any,
    options: dict[str, Any],
) -> SomeTensor:
    ctx = resolve(options.get("ctx"))
    files, found = check_consistent(
        ctx, lambda: _survey(paths, dtype), lambda got: flat.fingerprint(got[0])
    )
    return flat.load(make, files, as_given(dtype, found), options | {"ctx": ctx})


def write(tensor: FileBackedTensor, path: PathName, overwrite: bool) -> None:
    tensor._settle()
    ctx, encoded = tensor.ctx, io.BytesIO()
    target = check_consistent(
        ctx, lambda: on_disk(path).resolve(), lambda found: f"the output {found}"
    )
    fields = {"descr": tensor.numpy_dtype.str, "fortran_order": False, "shape": tuple(tensor.shape)}
    npy_format.write_array_header_1_0(encoded, fields)
    header = encoded.getvalue()
    offset = len(header) + tensor.local_range.start * row_bytes(tensor)

    def write_own(draft: Path) -> None:
        flat.write_rows(tensor, draft / target.name, offset, b"" if ctx.rank else header)

    def existing() -> list[Path]:
        return [target] if target.exists() else []

    write_files(ctx, target, overwrite, existing, write_own, npy_format.MAGIC_PREFIX)
