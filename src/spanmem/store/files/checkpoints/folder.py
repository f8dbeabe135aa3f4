"""Writes and reads a checkpoint's folder of columns, for stores and graphs alike."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.row_ranges import overlapping_parts, split_rows
from spanmem.context import Context
from spanmem.io.commit.committer import folder_committer
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.filesystems.object_stores import CreateFile
from spanmem.io.filesystems.paths import StoragePath, locate
from spanmem.io.listing.manifest import CHECKPOINT_FORMAT
from spanmem.store.files.batching import reserve_batch, row_bytes
from spanmem.store.files.checkpoints.checksums import ChecksumReader, ChecksumWriter
from spanmem.store.files.checkpoints.manifest import (
    CheckpointColumn,
    CheckpointFile,
    CheckpointManifest,
    CheckpointSchema,
)
from spanmem.store.files.types import FileBackedStore, FileBackedTensor, HostRows, PathName

AppendRows = Callable[[HostRows], None]
ColumnOpener = Callable[[int], contextlib.AbstractContextManager[AppendRows]]
"""Opens this rank's file of a column, given the column's position in the schema."""


def schema_of(
    store: FileBackedStore, kind: str, columns: list[CheckpointColumn]
) -> CheckpointSchema:
    """Return the schema for saving a store, with a copy of its notes.

    All ranks call this together, and raise unless they have the same columns.
    """

    def copy_notes() -> dict[str, Any]:
        return dict(json.loads(json.dumps(store.notes)))

    notes = check_consistent(store.ctx, copy_notes, lambda _: ", ".join(map(str, columns)))
    return CheckpointSchema(kind=kind, columns=columns, notes=notes)


def write(
    ctx: Context,
    schema: CheckpointSchema,
    write_columns: Callable[[ColumnOpener], None],
    folder: PathName,
    overwrite: bool,
    filesystem: Any,
) -> None:
    """Write a checkpoint that appears whole or not at all. All ranks call this together.

    ``write_columns`` must open each column once, and append this rank's rows.
    """

    def write_own(staging: StagingFolder) -> list[CheckpointFile]:
        written: list[CheckpointFile] = []
        with staging.streams(ctx, len(schema.columns)) as create:
            write_columns(partial(_open_column, staging, create, ctx.rank, written))
        return sorted(written, key=lambda file: file.column)

    def describe(staging: StagingFolder, by_rank: list[list[CheckpointFile]]) -> CheckpointManifest:
        return schema.with_files(list(chain.from_iterable(by_rank)))

    policy = OverwritePolicy(CHECKPOINT_FORMAT, overwrite)
    committer = folder_committer(ctx, folder, policy, filesystem, describe)
    committer.write_and_commit(write_own)


@contextlib.contextmanager
def _open_column(
    staging: StagingFolder,
    create: CreateFile,
    rank: int,
    written: list[CheckpointFile],
    column: int,
) -> Iterator[AppendRows]:
    """Yield a function that appends to a new file, which is then added to ``written``."""
    name = staging.stored_name(f"part-{rank:05}-{column:05}.bin")
    row_count = 0

    def append(rows: HostRows) -> None:
        nonlocal row_count
        writer.write(rows)
        staging.start_flush(sink)
        row_count += len(rows)

    with create(name) as sink:
        writer = ChecksumWriter(sink)
        yield append
        checksum = writer.finish()
        written.append(CheckpointFile(name=name, column=column, rows=row_count, checksum=checksum))


class CheckpointReader:
    """An open checkpoint. All ranks make it together, and then each reads it alone."""

    def __init__(self, ctx: Context, kind: str | None, folder: PathName, filesystem: Any) -> None:
        def find() -> tuple[StoragePath, CheckpointManifest]:
            place = locate(folder, filesystem)
            return place, CheckpointManifest.load(place, kind)

        def describe(found: tuple[StoragePath, CheckpointManifest]) -> str:
            return found[1].fingerprint()

        self._ctx = ctx
        self.place, self.manifest = check_consistent(ctx, find, describe)

    def read(self, column: int, rows: range, batch_rows: int) -> Generator[HostRows]:
        """Yield some rows of a column, verified, in batches of ``batch_rows`` and then the rest."""
        described = self.manifest.columns[column]
        width = described.row_bytes
        files = [file for file in self.manifest.files if file.column == column]
        file_starts = [0, *accumulate(file.rows for file in files)]
        open_index = None
        with contextlib.ExitStack() as open_file:
            for start, stop in split_rows(rows, batch_rows):
                runs = []
                for index, first, last in overlapping_parts(file_starts, start, stop):
                    if index != open_index:
                        open_file.close()
                        reader = self._open(files[index], width)
                        open_file.callback(reader.close)
                        open_index = index
                    with self._ctx.runtime.recorder.phase("read"):
                        runs.append(reader.read(first * width, last * width))
                if len(runs) != 1:
                    runs = [np.concatenate(runs)]
                # It is popped, so that this frame does not keep the batch alive.
                yield runs.pop().view(described.dtype).reshape(stop - start, *described.row_shape)

    def _open(self, file: CheckpointFile, width: int) -> ChecksumReader:
        return ChecksumReader(self.place / file.name, file.rows * width, file.checksum)

    def fill(self, tensor: FileBackedTensor, column: int) -> None:
        """Read a column into this rank's rows. Other ranks see them after the tensor's flush."""
        own = tensor.local_range
        with reserve_batch(self._ctx, row_bytes(tensor), copies=3) as batch_rows:
            for number, rows in enumerate(self.read(column, own, batch_rows)):
                tensor.write_local(own.start + number * batch_rows, rows)

    def verify(self, rows: range) -> None:
        """Raise if these rows are damaged in any column."""
        for index, column in enumerate(self.manifest.columns):
            with reserve_batch(self._ctx, column.row_bytes, copies=3) as batch_rows:
                for _ in self.read(index, rows, batch_rows):
                    pass

    def check_fits(
        self, saved: Sequence[CheckpointColumn], own: Sequence[CheckpointColumn]
    ) -> None:
        """Raise unless columns of the same name have the same dtype and shape."""
        own_by_name = {column.name: column for column in own}
        for column in saved:
            own_column = own_by_name.get(column.name, column)
            if own_column != column:
                raise ValueError(
                    f"{self.place.label} has {column}, but this store has {own_column}; use load "
                    "to make a store that fits"
                )

    def restore_notes(self, store: FileBackedStore) -> None:
        """Replace a store's notes with the saved ones, and mark it as restored."""
        store.notes.clear()
        store.notes.update(self.manifest.notes)
        store.mark_restored()
