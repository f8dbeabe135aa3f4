"""A folder of checksummed columns: what the checkpoints of stores and graphs share."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from spanmem.collectives.cutting import overlaps, spans
from spanmem.context import Context
from spanmem.files import publication
from spanmem.files.agreement import alike
from spanmem.files.manifest import CHECKPOINT_FORMAT
from spanmem.files.object_stores import CreateFile
from spanmem.files.output import Draft
from spanmem.files.replacing import OverwritePolicy
from spanmem.files.systems import Place, locate
from spanmem.store.files import checked
from spanmem.store.files.contents import Column, Contents, Outline, Shard
from spanmem.store.files.pieces import room, row_bytes
from spanmem.store.files.seams import Name, Rows, Store, Tensor

Append = Callable[[Rows], None]
Opener = Callable[[int], contextlib.AbstractContextManager[Append]]
"""Opens this rank's file of a column, by the column's place."""


def notes_of(store: Store, columns: Sequence[Column]) -> dict[str, Any]:
    """A copy. All ranks call this together, and raise unless they have the same columns."""

    def snapshot() -> dict[str, Any]:
        return dict(json.loads(json.dumps(store._notes)))

    return alike(store._ctx, snapshot, lambda _: ", ".join(map(str, columns)))


def write(
    ctx: Context,
    outline: Outline,
    fill: Callable[[Opener], None],
    folder: Name,
    overwrite: bool,
    filesystem: Any,
) -> None:
    """All ranks call this together. ``fill`` opens each column once."""

    def write_own(draft: Draft) -> list[Shard]:
        shards: list[Shard] = []
        with draft.streams(ctx, len(outline.columns)) as create:
            fill(partial(_shard, draft, create, ctx.rank, shards))
        return sorted(shards, key=lambda shard: shard.column)

    def describe(draft: Draft, shares: list[list[Shard]]) -> Contents:
        return outline.with_files([shard for own in shares for shard in own])

    policy = OverwritePolicy(CHECKPOINT_FORMAT, overwrite)
    publication.of_a_folder(ctx, folder, policy, filesystem, describe).complete(write_own)


@contextlib.contextmanager
def _shard(
    draft: Draft, create: CreateFile, rank: int, shards: list[Shard], column: int
) -> Iterator[Append]:
    name, count = draft.name_for(f"part-{rank:05}-{column:05}.bin"), 0

    def append(rows: Rows) -> None:
        nonlocal count
        writer.write(rows)
        draft.hasten(sink)
        count += len(rows)

    with create(name) as sink:
        writer = checked.Writer(sink)
        yield append
        shards.append(Shard(name, column, count, writer.finish()))


class Checkpoint:
    """All ranks make it together. Reading involves no other rank."""

    def __init__(self, ctx: Context, kind: str | None, folder: Name, filesystem: Any) -> None:
        def find() -> tuple[Place, Contents]:
            place = locate(folder, filesystem)
            return place, Contents.load(place, kind)

        self._ctx = ctx
        self.place, self.contents = alike(ctx, find, lambda found: found[1].fingerprint())

    def read(self, column: int, rows: range, step: int) -> Generator[Rows]:
        """Verified pieces of ``step`` rows, and then the rest."""
        form = self.contents.columns[column]
        shards = [shard for shard in self.contents.files if shard.column == column]
        starts = [0, *accumulate(shard.rows for shard in shards)]
        width, current = form.row_bytes, None
        with contextlib.ExitStack() as opened:
            for start, stop in spans(rows, step):
                runs = []
                for index, first, last in overlaps(starts, start, stop):
                    if index != current:
                        opened.close()
                        shard, current = shards[index], index
                        place = self.place / shard.name
                        reader = checked.Reader(place, shard.rows * width, shard.checksum)
                        opened.callback(reader.close)
                    with self._ctx._manager.recorder.phase("read"):
                        runs.append(reader.read(first * width, last * width))
                runs = runs if len(runs) == 1 else [np.concatenate(runs)]
                yield runs.pop().view(form.dtype).reshape(stop - start, *form.row_shape)

    def fill(self, tensor: Tensor, column: int) -> None:
        """This rank's rows. Other ranks see them once the tensor has settled."""
        own = tensor.local_range
        with room(self._ctx, row_bytes(tensor), copies=3) as step:
            for piece, rows in enumerate(self.read(column, own, step)):
                tensor._absorb(own.start + piece * step, rows)

    def verify(self, rows: range) -> None:
        for index, column in enumerate(self.contents.columns):
            with room(self._ctx, column.row_bytes, copies=3) as step:
                for _ in self.read(index, rows, step):
                    pass

    def check_fits(self, saved: Sequence[Column], own: Sequence[Column]) -> None:
        """Columns of the same name must be alike."""
        by_name = {column.name: column for column in own}
        for column in saved:
            if (other := by_name.get(column.name, column)) != column:
                raise ValueError(
                    f"{self.place.label} has {column}, but this store has {other}; use load to "
                    "make a store that fits"
                )

    def restore_notes(self, store: Store) -> None:
        store._notes.clear()
        store._notes.update(self.contents.notes)
        store._mark_restored()
