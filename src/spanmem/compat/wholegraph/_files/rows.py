"""Moves rows between a tensor and the files of a `RowFiles`."""

import contextlib
import os
import stat
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from spanmem.atomic_file import write_atomically
from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.comm.hosts import host_id
from spanmem.compat.wholegraph._files.listing import RowFiles, footer_of
from spanmem.compat.wholegraph._files.round_robin import RoundRobin
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.store.files.batching import (
    collective_write,
    for_each_local_batch,
    reserve_batch,
    row_bytes,
)
from spanmem.store.files.formats import flat, parquet
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.raw_bytes import bytes_of
from spanmem.store.files.types import PathName

_INDEX_BYTES_PER_ROW = 24


def check_files_fit(tensor: Any, files: RowFiles, round_robin_size: int = 0) -> None:
    """Raise on all ranks unless the files fill the tensor, apart from a round robin's padding."""
    ctx = tensor.ctx
    rows = files.shape[0]
    length = tensor.shape[0]

    def check() -> int:
        block_size = whole_number("round_robin_size", round_robin_size, 0)
        if block_size and files.is_parquet:
            raise ValueError("round_robin_size is for binary files only; leave it out")
        if rows > length or (rows < length and not block_size):
            raise ValueError(
                f"the files have {rows:,} rows, but the tensor has {length:,}; check the dtype, "
                "the width and the list of files, or read into a part of it from get_sub_tensor"
            )
        own = RoundRobin(block_size, ctx.size).shard_length(rows, ctx.rank) if block_size else 0
        if own > len(tensor.local_range):
            raise ValueError(
                f"blocks of {block_size} give rank {ctx.rank} {own:,} rows, but it holds "
                f"{len(tensor.local_range):,}; make the tensor longer"
            )
        return block_size

    check_consistent(ctx, check, lambda block_size: f"round_robin_size={block_size}")


def read_files(tensor: Any, files: RowFiles, round_robin_size: int = 0) -> None:
    """Fill a tensor from the files. All ranks call this, and each reads only its own rows."""
    check_files_fit(tensor, files, round_robin_size)
    first_rows = [0, *accumulate(file.shape[0] for file in files.files)]
    if files.is_parquet:
        for file, first_row in zip(files.files, first_rows, strict=False):
            _read_parquet(tensor[first_row : first_row + file.shape[0]], file.path)
    elif round_robin_size:
        round_robin = RoundRobin(round_robin_size, tensor.ctx.size)
        with collective_write(tensor):
            on_all_ranks(
                tensor.ctx, lambda: _read_own_blocks(tensor, files.files, first_rows, round_robin)
            )
    else:
        flat.fill(tensor, files.files)


def _read_parquet(tensor: Any, path: Path) -> None:
    def existing_tensor(*args: Any, **options: Any) -> Any:
        """Stand in for the constructor with which the loader would make a new tensor."""
        return tensor

    names = footer_of(path).schema.names
    columns = names if len(tensor.shape) == 2 else names[0]
    parquet.load(existing_tensor, [path], columns, tensor.numpy_dtype, None, {"ctx": tensor.ctx})


def _read_own_blocks(
    tensor: Any, files: list[FlatFile], first_rows: list[int], round_robin: RoundRobin
) -> None:
    rank = tensor.ctx.rank
    width = row_bytes(tensor)
    with reserve_batch(tensor.ctx, width + _INDEX_BYTES_PER_ROW, copies=3) as batch_rows:
        for file, first_row in zip(files, first_rows, strict=False):
            positions = range(
                round_robin.shard_length(first_row, rank),
                round_robin.shard_length(first_row + file.shape[0], rank),
            )
            for start, stop in split_rows(positions, batch_rows):
                # The file is mapped afresh for each batch, so its pages do not stay in the process.
                data = np.memmap(file.path, np.uint8, "r", shape=(file.shape[0], width))
                ids = round_robin.ids_at(rank, np.arange(start, stop))
                rows = np.asarray(data)[ids - first_row]
                rows = rows.view(file.dtype).reshape(-1, *file.shape[1:])
                tensor.write_local(tensor.local_range.start + start, rows)


def write_local_file(tensor: Any, filename: PathName) -> None:
    """Replace a file of this rank's own with its rows, whole or not at all. All ranks call this."""
    path = on_all_ranks(tensor.ctx, lambda: Path(filename).resolve())
    _check_distinct_files(tensor.ctx, path)
    tensor.flush()
    on_all_ranks(tensor.ctx, lambda: _replace_file(tensor, path))


def _replace_file(tensor: Any, path: Path) -> None:
    """Write this rank's rows. A file that is replaced passes its permissions on."""
    try:
        with write_atomically(path) as file:
            for_each_local_batch(tensor, lambda rows: file.write(bytes_of(rows).data))
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _check_distinct_files(ctx: Context, path: Path) -> None:
    """Raise on all ranks if two on one host name the same file, which would keep one's rows."""
    writers: dict[tuple[str, Path], int] = {}
    for rank, (host, their_path) in enumerate(all_gather((host_id(), path), ctx)):
        first = writers.setdefault((host, their_path), rank)
        if first != rank:
            raise ValueError(
                f"ranks {first} and {rank} would both write {their_path}; give each a file of its "
                "own, or use to_file_prefix"
            )
