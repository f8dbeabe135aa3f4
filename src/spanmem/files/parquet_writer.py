"""Tables into Parquet files, on several threads, within the budgets."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.context import Context
from spanmem.files.output import naming_the_folder, sync
from spanmem.table.form import Form, Layout, Node
from spanmem.table.table import Table

MiB = 1 << 20
_COPIES = 3  # of a row group: as Arrow arrays, encoded, and compressed
_GOOD_GROUP_BYTES = 16 * MiB
_SMALL_DICTIONARY = 4096

Pieces = Callable[[int], Iterable[Table]]
"""Gives a file's rows in tables of about this many bytes."""


def write(
    ctx: Context,
    schema: pa.Schema,
    files: Sequence[tuple[Path, Pieces]],
    nbytes: int,
    on_rows: Callable[[int], None],
) -> dict[str, tuple[int, int]]:
    """Write each file and flush it to its disk. Gives the rows and bytes of each, by name.

    ``nbytes`` is about how much they hold in all. A quarter of the host budget at most is reserved
    for pyarrow's encoding. That sets how many files are open at once, and their row groups' size.
    """
    memory = ctx._manager
    room = min(pool.budget for pool in memory.pools.values()) // 4
    allowance = min(
        ctx.memory.host_budget // 4, _COPIES * room, _COPIES * max(nbytes, _GOOD_GROUP_BYTES)
    )
    threads = max(
        min(allowance // (_COPIES * _GOOD_GROUP_BYTES), memory.cores.count, len(files)), 1
    )
    group_bytes = min(allowance // (_COPIES * threads), 128 * MiB)
    waiting, lock, failed = iter(files), threading.Lock(), threading.Event()
    # A reader builds one dictionary for a row group, which small codes may not be able to index.
    least_bytes = 0 if _has_small_codes(Form(schema.types)) else group_bytes // 2
    written: dict[str, tuple[int, int]] = {}

    def work() -> None:
        try:
            while not failed.is_set():
                with lock:
                    if (file := next(waiting, None)) is None:
                        return
                path, pieces = file
                written[path.name] = write_file(path, _row_groups(pieces(group_bytes), least_bytes))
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


def _row_groups(pieces: Iterable[Table], least_bytes: int) -> Iterator[pa.Table]:
    tables, nbytes = [], 0
    for piece in pieces:
        if len(piece):
            tables.append(_without_unused_entries(piece.to_arrow()))
            nbytes += max(piece.nbytes, tables[-1].get_total_buffer_size())
        piece.close()
        if tables and nbytes >= least_bytes:
            yield pa.concat_tables(tables)
            tables, nbytes = [], 0
    if tables:
        yield pa.concat_tables(tables)


def _has_small_codes(form: Form) -> bool:
    def within(node: Node) -> bool:
        small = node.layout is Layout.DICTIONARY and node.type.bit_width < 32
        return small or any(map(within, node.children))

    return any(map(within, form.columns))


def _without_unused_entries(table: pa.Table) -> pa.Table:
    """Otherwise each row group would store all of a large dictionary."""

    def pruned(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
        if len(chunk.dictionary) <= max(len(chunk), _SMALL_DICTIONARY):
            return chunk
        renumbered = chunk.indices.dictionary_encode()
        codes = renumbered.indices.cast(chunk.type.index_type)
        return pa.DictionaryArray.from_arrays(codes, chunk.dictionary.take(renumbered.dictionary))

    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and not field.type.ordered:
            chunks = [pruned(chunk) for chunk in table[index].chunks]
            table = table.set_column(index, field, pa.chunked_array(chunks, field.type))
    return table
