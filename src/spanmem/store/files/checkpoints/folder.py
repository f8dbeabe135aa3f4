"""A folder of checksummed columns: what the checkpoints of stores and graphs share."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.row_ranges import overlapping_parts, split_rows
from spanmem.context import Context
from spanmem.io.commit import committer
from spanmem.io.commit.disk import StagingFolder
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.filesystems.object_stores import CreateFile
from spanmem.io.filesystems.paths import StoragePath, locate
from spanmem.io.listing.manifest import CHECKPOINT_FORMAT
from spanmem.store.files.batching import reserve_batch, row_bytes
from spanmem.store.files.checkpoints import checksums
from spanmem.store.files.checkpoints.manifest import (
    CheckpointColumn,
    CheckpointFile,
    CheckpointManifest,
    CheckpointSchema,
)
from spanmem.store.files.types import FileBackedStore, FileBackedTensor, HostRows, PathName

AppendRows = Callable[[HostRows], None]
ColumnOpener = Callable[[int], contextlib.AbstractContextManager[AppendRows]]
"""Opens this rank's file of a column, by the column's place."""


def notes_of(store: FileBackedStore, columns: Sequence[CheckpointColumn]) -> dict[str, Any]:
    """A copy. All ranks call this together, and raise unless they have the same columns."""

    def snapshot() -> dict[str, Any]:
        return dict(json.loads(json.dumps(store.notes)))

    return check_consistent(store.ctx, snapshot, lambda _: ", ".join(map(str, columns)))


def write(
    ctx: Context,
    outline: CheckpointSchema,
    fill: Callable[[ColumnOpener], None],
    folder: PathName,
    overwrite: bool,
    filesystem: Any,
) -> None:
    """All ranks call this together. ``fill`` opens each column once."""

    def write_own(draft: StagingFolder) -> list[CheckpointFile]:
        shards: list[CheckpointFile] = []
        with draft.streams(ctx, len(outline.columns)) as create:
            fill(partial(_shard, draft, create, ctx.rank, shards))
        return sorted(shards, key=lambda shard: shard.column)

    def describe(draft: StagingFolder, shares: list[list[CheckpointFile]]) -> CheckpointManifest:
        return outline.with_files([shard for own in shares for shard in own])

    policy = OverwritePolicy(CHECKPOINT_FORMAT, overwrite)
    committer.folder_committer(ctx, folder, policy, filesystem, describe).write_and_commit(
        write_own
    )


@contextlib.contextmanager
def _shard(
    draft: StagingFolder, create: CreateFile, rank: int, shards: list[CheckpointFile], column: int
) -> Iterator[AppendRows]:
    name, count = draft.stored_name(f"part-{rank:05}-{column:05}.bin"), 0

    def append(rows: HostRows) -> None:
        nonlocal count
        writer.write(rows)
        draft.start_flush(sink)
        count += len(rows)

    with create(name) as sink:
        writer = checksums.ChecksumWriter(sink)
        yield append
        shards.append(CheckpointFile(name, column, count, writer.finish()))


class CheckpointReader:
    """All ranks make it together. Reading involves no other rank."""

    def __init__(self, ctx: Context, kind: str | None, folder: PathName, filesystem: Any) -> None:
        def find() -> tuple[StoragePath, CheckpointManifest]:
            place = locate(folder, filesystem)
            return place, CheckpointManifest.load(place, kind)

        self._ctx = ctx
        self.place, self.manifest = check_consistent(
            ctx, find, lambda found: found[1].fingerprint()
        )

    def read(self, column: int, rows: range, step: int) -> Generator[HostRows]:
        """Verified pieces of ``step`` rows, and then the rest."""
        form = self.manifest.columns[column]
        shards = [shard for shard in self.manifest.files if shard.column == column]
        starts = [0, *accumulate(shard.rows for shard in shards)]
        width, current = form.row_bytes, None
        with contextlib.ExitStack() as opened:
            for start, stop in split_rows(rows, step):
                runs = []
                for index, first, last in overlapping_parts(starts, start, stop):
                    if index != current:
                        opened.close()
                        shard, current = shards[index], index
                        place = self.place / shard.name
                        reader = checksums.ChecksumReader(place, shard.rows * width, shard.checksum)
                        opened.callback(reader.close)
                    with self._ctx.runtime.recorder.phase("read"):
                        runs.append(reader.read(first * width, last * width))
                runs = runs if len(runs) == 1 else [np.concatenate(runs)]
                yield runs.pop().view(form.dtype).reshape(stop - start, *form.row_shape)

    def fill(self, tensor: FileBackedTensor, column: int) -> None:
        """This rank's rows. Other ranks see them once the tensor has settled."""
        own = tensor.local_range
        with reserve_batch(self._ctx, row_bytes(tensor), copies=3) as step:
            for piece, rows in enumerate(self.read(column, own, step)):
                tensor.write_local(own.start + piece * step, rows)

    def verify(self, rows: range) -> None:
        for index, column in enumerate(self.manifest.columns):
            with reserve_batch(self._ctx, column.row_bytes, copies=3) as step:
                for _ in self.read(index, rows, step):
                    pass

    def check_fits(
        self, saved: Sequence[CheckpointColumn], own: Sequence[CheckpointColumn]
    ) -> None:
        """Columns of the same name must be alike."""
        by_name = {column.name: column for column in own}
        for column in saved:
            if (other := by_name.get(column.name, column)) != column:
                raise ValueError(
                    f"{self.place.label} has {column}, but this store has {other}; use load to "
                    "make a store that fits"
                )

    def restore_notes(self, store: FileBackedStore) -> None:
        store.notes.clear()
        store.notes.update(self.manifest.notes)
        store._mark_restored()
