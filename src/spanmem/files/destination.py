"""A folder of Parquet files that all ranks write together."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.collectives.values import all_to_all
from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.files import parquet_writer
from spanmem.files.agreement import alike, on_all_ranks, on_first_rank
from spanmem.files.manifest import Key, Manifest, Part, part_name
from spanmem.files.output import Draft, Output, output_at
from spanmem.files.parquet_encoding import USUAL
from spanmem.files.parquet_writer import Pieces
from spanmem.files.source import Partitioning
from spanmem.files.systems import Place, each, locate
from spanmem.files.uploads import StoreDraft, Upload
from spanmem.table import schemas
from spanmem.table.hash import HASH_VERSION, find_column

Files = Iterable[tuple[int | None, Pieces]]
"""Each file's partition, or None where the output has no keys, and its rows."""


@dataclass
class Written:
    """One rank's files in a draft: by ``partitions``, or as ``runs`` in order. Picklable."""

    schema: pa.Schema | None = None
    partitions: dict[int, Part] = field(default_factory=dict)
    runs: list[Part] = field(default_factory=list)

    def add(
        self,
        ctx: Context,
        draft: Draft,
        schema: pa.Schema,
        files: Files,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
    ) -> None:
        """Write more files. No other rank takes part."""
        partitions: dict[int, str] = {}
        runs: list[str] = []

        def named() -> Iterator[tuple[str, Pieces]]:
            for partition, pieces in files:
                if partition is None:
                    runs.append(_run_name(ctx.rank, len(self.runs) + len(runs)))
                elif partition in partitions or partition in self.partitions:
                    raise ValueError(f"partition {partition} was given twice")
                else:
                    partitions[partition] = part_name(partition)
                yield (runs[-1] if partition is None else partitions[partition]), pieces

        self.schema = schema
        todo = list(named()) if isinstance(files, Sequence) else named()
        parts = parquet_writer.write(ctx, draft, schema, todo, allowance, on_rows)
        self.partitions |= {partition: parts[name] for partition, name in partitions.items()}
        self.runs += [parts[name] for name in runs]


def complete(
    draft: Draft, shares: Sequence[Written], partitioning: Partitioning | None
) -> Manifest:
    """Add the empty files that no rank wrote, and describe them all. ``shares`` is by rank."""
    schema = _one_schema(shares)
    runs = [part for share in shares for part in share.runs]
    parts = {number: part for share in shares for number, part in share.partitions.items()}
    count = partitioning.partitions if partitioning else 0
    if len(parts) < sum(len(share.partitions) for share in shares):
        raise ValueError("two ranks wrote the same partition")
    if (partitioning and runs) or not all(0 <= number < count for number in parts):
        raise ValueError(f"the files that were written do not fit {partitioning}")
    if partitioning:
        missing = [number for number in range(count) if number not in parts]
        parts |= zip(missing, _empty_files(draft, schema, map(part_name, missing)), strict=True)
        files = [parts[number] for number in range(count)]
    else:
        files = runs or _empty_files(draft, schema, [_run_name(0, 0)])
    names = partitioning.keys if partitioning else ()
    keys = [Key(name, str(schema[find_column(schema, name)].type)) for name in names]
    return Manifest(HASH_VERSION, keys, len(files), sum(part.rows for part in files), files)


def _run_name(rank: int, index: int) -> str:
    return f"part-{rank:05}-{index:05}.parquet"


def _one_schema(shares: Sequence[Written]) -> pa.Schema:
    known = [(rank, share.schema) for rank, share in enumerate(shares) if share.schema is not None]
    if not known:
        raise ValueError("no rank has called write(), so the output has no schema")
    first, schema = known[0]
    for rank, other in known:
        schema = schemas.merge(schema, other, f"rank {first}", f"rank {rank}")
    return schema


def _empty_files(draft: Draft, schema: pa.Schema, names: Iterable[str]) -> list[Part]:
    pq.ParquetWriter(encoded := pa.BufferOutputStream(), schema, **USUAL).close()
    data = encoded.getvalue()

    def one(name: str) -> Part:
        with draft.create(name) as sink:
            sink.write(data)
        return Part(name, 0, data.size)

    return each(one, list(map(draft.name_for, names)))


def check_in_sight(draft: Draft, folder: str) -> None:
    if not draft.exists():
        raise FileNotFoundError(
            f"{socket.gethostname()} does not see {folder}; write where all hosts can"
        )


def _as_output(place: Place) -> str:
    return f"the output {place.path if place.system else os.path.abspath(place.path)}"


class Destination:
    """All ranks enter it together, `write` their files, and `commit` together.

    An error in entering or committing is raised as itself on every rank, and the context stays
    usable. Leaving without a commit removes what was written.
    """

    def __init__(
        self,
        ctx: Context,
        folder: str | os.PathLike[str],
        overwrite: bool = False,
        filesystem: Any = None,
    ) -> None:
        self._ctx, self._folder = ctx, folder
        self._overwrite, self._filesystem = overwrite, filesystem
        self._written, self._exits = Written(), ExitStack()
        self._committing = False

    def __enter__(self) -> Self:
        def begin() -> Draft:
            self._output: Output | Upload = output_at(place, self._overwrite)
            self._exits.enter_context(self._output)
            return self._output.files

        ctx = self._ctx
        place = alike(ctx, lambda: locate(self._folder, self._filesystem), _as_output)
        self._label = place.label
        try:
            self._draft = on_first_rank(ctx, begin)
            on_all_ranks(ctx, lambda: check_in_sight(self._draft, place.label))
        except BaseException:
            self._exits.close()
            raise
        return self

    def write(
        self,
        schema: pa.Schema,
        files: Files,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
    ) -> None:
        """This rank's files, several at once, reserving at most ``allowance`` host bytes.

        ``files`` is advanced by the writing threads, one at a time, each when it has nothing to do.
        The tables are closed. It may be called again, but not by two threads at once.
        """
        try:
            self._written.add(self._ctx, self._draft, schema, files, allowance, on_rows)
        except FileNotFoundError:
            if self._ctx.size == 1 or self._draft.exists():
                raise
            # Another rank removed the draft, and its error is the one to report.
            self._ctx._comm.check()
            raise RankFailed(0, f"gave up writing {self._label}") from None

    def commit(self, partitioning: Partitioning | None) -> None:
        """On return the output is there for every rank."""

        def publish() -> None:
            in_order = [shares[rank] for rank in range(self._ctx.size)]
            self._output.publish(complete(self._draft, in_order, partitioning))
            self._exits.close()

        self._committing = True
        shares = all_to_all({0: self._written}, self._ctx)
        on_first_rank(self._ctx, publish)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._exits.close()
        if error and self._ctx.rank:
            # The first rank cleans up, unless it is dead or does not know of the latest uploads.
            orphaned = isinstance(error, RankFailed) and error.rank == self._ctx._team.members[0]
            if orphaned or (isinstance(self._draft, StoreDraft) and not self._committing):
                self._draft.discard()
