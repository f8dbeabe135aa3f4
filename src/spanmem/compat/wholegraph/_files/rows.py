"""Moves rows between a tensor and the files of a `RowFiles`."""

import contextlib
import secrets
import shutil
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from spanmem.collectives.consistency import check_consistent, on_all_ranks
from spanmem.collectives.row_ranges import split_rows
from spanmem.collectives.values import all_gather
from spanmem.comm.hosts import host_id
from spanmem.compat.wholegraph._files.listing import RowFiles
from spanmem.compat.wholegraph._files.round_robin import RoundRobin
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.store.files.batching import collective_write, reserve_batch, row_bytes
from spanmem.store.files.formats import flat, parquet
from spanmem.store.files.formats.flat import FlatFile
from spanmem.store.files.types import PathName


def check_fit(tensor: Any, listing: RowFiles, round_robin_size: int = 0) -> None:
    """Raise on all ranks unless the files fill the tensor, less what dealing in blocks adds."""
    ctx, rows, length = tensor.ctx, listing.shape[0], tensor.shape[0]

    def check() -> int:
        block = whole_number("round_robin_size", round_robin_size, 0)
        if block and listing.is_parquet:
            raise ValueError("round_robin_size is for binary files only; leave it out")
        if rows > length or (rows < length and not block):
            raise ValueError(
                f"the files have {rows:,} rows, but the tensor has {length:,}; check the dtype, "
                "the width and the list of files, or read into a part of it from get_sub_tensor"
            )
        dealt = RoundRobin(block, ctx.size).count(rows, ctx.rank) if block else 0
        if dealt > len(tensor.local_range):
            raise ValueError(
                f"blocks of {block} give rank {ctx.rank} {dealt:,} rows, but it holds "
                f"{len(tensor.local_range):,}; make the tensor longer"
            )
        return block

    check_consistent(ctx, check, lambda block: f"round_robin_size={block}")


def read(tensor: Any, listing: RowFiles, round_robin_size: int = 0) -> None:
    """All ranks call this, and each reads only its own rows."""
    check_fit(tensor, listing, round_robin_size)
    starts = [0, *accumulate(file.shape[0] for file in listing.files)]
    if listing.is_parquet:
        for file, start in zip(listing.files, starts, strict=False):
            _read_parquet(tensor[start : start + file.shape[0]], file.path)
    elif round_robin_size:
        turns = RoundRobin(round_robin_size, tensor.ctx.size)
        with collective_write(tensor):
            on_all_ranks(tensor.ctx, lambda: _read_own_turns(tensor, listing.files, starts, turns))
    else:
        flat.fill(tensor, listing.files)


def _read_parquet(part: Any, path: Path) -> None:
    names = pq.read_schema(path).names
    columns = names if len(part.shape) == 2 else names[0]
    parquet.load(lambda *_, **__: part, [path], columns, part.numpy_dtype, None, {"ctx": part.ctx})


def _read_own_turns(
    tensor: Any, files: list[FlatFile], starts: list[int], turns: RoundRobin
) -> None:
    ctx, width = tensor.ctx, row_bytes(tensor)
    with reserve_batch(ctx, width + 24, copies=3) as step:
        for file, first in zip(files, starts, strict=False):
            places = range(
                turns.count(first, ctx.rank), turns.count(first + file.shape[0], ctx.rank)
            )
            for start, stop in split_rows(places, step):
                # Mapped afresh for each piece, so that its pages do not stay with the process.
                data = np.memmap(file.path, np.uint8, "r", shape=(file.shape[0], width))
                rows = np.asarray(data)[turns.ids(ctx.rank, np.arange(start, stop)) - first]
                rows = rows.view(file.dtype).reshape(-1, *file.shape[1:])
                tensor._absorb(tensor.local_range.start + start, rows)


def write(tensor: Any, filename: PathName) -> None:
    """All ranks call this. Each replaces a file of its own, whole or not at all."""

    def write_own() -> None:
        draft = path.with_name(f".spanmem-{secrets.token_hex(8)}")
        try:
            flat.write_rows(tensor, draft)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            draft.unlink(missing_ok=True)

    path = on_all_ranks(tensor.ctx, lambda: Path(filename).resolve())
    _check_apart(tensor.ctx, path)
    tensor._settle()
    on_all_ranks(tensor.ctx, write_own)


def _check_apart(ctx: Context, path: Path) -> None:
    """Raise on all ranks if two on one host name the same file, which would keep one's rows."""
    writers: dict[tuple[str, Path], int] = {}
    for rank, place in enumerate(all_gather((host_id(), path), ctx)):
        first = writers.setdefault(place, rank)
        if first != rank:
            raise ValueError(
                f"ranks {first} and {rank} would both write {place[1]}; give each a file of its "
                "own, or use to_file_prefix"
            )
