"""A folder of checksummed columns: what the checkpoints of stores and graphs share."""

import contextlib
import json
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from spanmem.context import Context
from spanmem.files.agreement import alike
from spanmem.files.output import Draft
from spanmem.files.systems import Place, locate
from spanmem.store.files import checked
from spanmem.store.files.contents import Column, Contents, Shard
from spanmem.store.files.pieces import overlaps, room, spans
from spanmem.store.files.publishing import Name, write_folder
from spanmem.store.files.seams import Rows, Store

Appenders = Sequence[Callable[[Rows], None]]
"""For each column, the way to add rows to this rank's file."""


def write(
    store: Store,
    kind: str,
    columns: list[Column],
    fill: Callable[[Appenders], None],
    folder: Name,
    overwrite: bool,
    filesystem: Any,
) -> None:
    ctx = store._ctx

    def snapshot() -> dict[str, Any]:
        return dict(json.loads(json.dumps(store._notes)))

    def write_own(draft: Draft) -> list[Shard]:
        with contextlib.ExitStack() as files:
            shards = [ShardWriter(files, draft, ctx.rank, i) for i in range(len(columns))]
            fill([shard.append for shard in shards])
            return [shard.finish() for shard in shards]

    def describe(draft: Draft, shares: list[list[Shard]]) -> Contents:
        rows = sum(share[0].rows for share in shares)
        return Contents(kind, rows, columns, notes, [shard for own in shares for shard in own])

    notes = alike(ctx, snapshot, lambda _: ", ".join(map(str, columns)))
    write_folder(ctx, folder, overwrite, filesystem, write_own, describe)


class ShardWriter:
    def __init__(self, files: contextlib.ExitStack, draft: Draft, rank: int, column: int) -> None:
        self._name = draft.name_for(f"part-{rank:05}-{column:05}.bin")
        self._writer = checked.Writer(files.enter_context(draft.create(self._name)))
        self._column, self._rows = column, 0

    def append(self, rows: Rows) -> None:
        self._writer.write(rows)
        self._rows += len(rows)

    def finish(self) -> Shard:
        return Shard(self._name, self._column, self._rows, self._writer.finish())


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
        width, current = form.row_bytes, -1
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
