"""Tables into Parquet files, on several threads, within the budgets."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.context import Context
from spanmem.files.output import naming_the_folder, sync
from spanmem.table.table import Table

MiB = 1 << 20
_COPIES = 3  # of a row group: as Arrow arrays, encoded, and compressed
_GOOD_GROUP_BYTES = 16 * MiB

Pieces = Callable[[int], Iterable[Table]]
"""Gives a file's rows in tables of about this many bytes."""


def write(
    ctx: Context,
    schema: pa.Schema,
    files: Iterable[tuple[Path, Pieces]],
    on_rows: Callable[[int], None],
) -> dict[str, tuple[int, int]]:
    """Write each file and flush it to its disk. Gives the rows and bytes of each, by name.

    A quarter of the host budget at most is reserved for pyarrow's encoding. That sets how many
    files are open at once, and how large their row groups are.
    """
    memory = ctx._manager
    room = min(pool.budget for pool in memory.pools.values()) // 4
    allowance = min(ctx.memory.host_budget // 4, _COPIES * room)
    threads = max(min(allowance // (_COPIES * _GOOD_GROUP_BYTES), memory.cores.count), 1)
    group_bytes = min(allowance // (_COPIES * threads), 128 * MiB)
    waiting, lock, failed = iter(files), threading.Lock(), threading.Event()
    written: dict[str, tuple[int, int]] = {}

    def work() -> None:
        try:
            while not failed.is_set():
                with lock:
                    if (file := next(waiting, None)) is None:
                        return
                path, pieces = file
                written[path.name] = write_file(path, _row_groups(pieces(group_bytes), group_bytes))
        except BaseException:
            failed.set()
            raise

    def write_file(path: Path, groups: Iterator[pa.Table]) -> tuple[int, int]:
        rows = 0
        with naming_the_folder(path.parent.parent):
            with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
                for group in groups:
                    if failed.is_set():
                        break
                    with memory.recorder.phase("write"):
                        writer.write_table(group, row_group_size=len(group))
                    rows += len(group)
                    on_rows(len(group))
                    del group
            sync(path)
        return rows, os.path.getsize(path)

    with (
        ctx.memory.reserve(threads * _COPIES * group_bytes, "host"),
        ThreadPoolExecutor(threads, "spanmem-write") as pool,
    ):
        for worker in [pool.submit(work) for _ in range(threads)]:
            worker.result()
    return written


def _row_groups(pieces: Iterable[Table], group_bytes: int) -> Iterator[pa.Table]:
    tables, nbytes = [], 0
    for piece in pieces:
        if len(piece):
            tables.append(piece.to_arrow())
            nbytes += max(piece.nbytes, tables[-1].get_total_buffer_size())
        piece.close()
        if nbytes >= group_bytes // 2:
            yield pa.concat_tables(tables)
            tables, nbytes = [], 0
    if tables:
        yield pa.concat_tables(tables)
