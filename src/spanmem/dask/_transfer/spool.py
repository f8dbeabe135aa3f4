"""Keeps tables in a temporary file, for a Dask that has no workers to keep them."""

import os
import uuid
import weakref
from typing import NoReturn

import pyarrow as pa

from spanmem.config import Settings
from spanmem.errors import DiskFull
from spanmem.memory.pools.spill_folder import SpillFolder


class TableSpool:
    """Arrow tables in a file that has no name, and that goes when this object is collected.

    Any threads may read, once all the tables have been added.
    """

    def __init__(self) -> None:
        self._folder = SpillFolder.choose(Settings.resolve().spill_dir)
        self._file = self._folder.open_file()
        weakref.finalize(self, self._file.close)
        self._token = uuid.uuid4().hex
        self._offsets = [0]

    def add(self, table: pa.Table) -> None:
        try:
            with (
                open(self._file.fileno(), "wb", closefd=False) as sink,
                pa.ipc.new_stream(sink, table.schema) as writer,
            ):
                writer.write_table(table)
        except OSError as error:
            raise DiskFull(
                f"cannot write to {self._folder} ({error}); free space, or set SPANMEM_SPILL_DIR"
            ) from error
        self._offsets.append(self._file.tell())

    def read(self, number: int) -> pa.Table:
        start, end = self._offsets[number : number + 2]
        data = pa.allocate_buffer(end - start)
        done = 0
        while done < len(data):
            done += os.preadv(self._file.fileno(), [memoryview(data)[done:]], start + done)
        return pa.ipc.open_stream(data).read_all()

    def __dask_tokenize__(self) -> str:
        return self._token

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "this dataframe lies in a private file of this process; to use it on a cluster, "
            "make the Client before calling from_dataset"
        )
