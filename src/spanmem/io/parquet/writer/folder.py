"""A folder of Parquet files that all ranks write together."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.io.commit.committer import folder_committer
from spanmem.io.commit.disk import StagingFolder
from spanmem.io.commit.object_store import WriteConflict
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.filesystems.paths import each
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.manifest import (
    TABLE_FORMAT,
    Manifest,
    ManifestFile,
    PartFile,
    PartitionKey,
    part_name,
)
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.writer import files as parquet_writer
from spanmem.io.parquet.writer.encodings import empty_file
from spanmem.io.parquet.writer.files import TableProducer
from spanmem.io.scan.source import Partitioning
from spanmem.table import schemas
from spanmem.table.kernels.hash import HASH_VERSION
from spanmem.table.schemas import find_column

FilesToWrite = Iterable[tuple[int | None, TableProducer]]
"""Each file's partition, or None where the output has no keys, and its rows."""


@dataclass
class WrittenParts:
    """One rank's files in a draft: by ``partitions``, or as ``runs`` in order. Picklable."""

    schema: pa.Schema | None = None
    partitions: dict[int, PartFile] = field(default_factory=dict)
    runs: list[PartFile] = field(default_factory=list)

    def add(
        self,
        ctx: Context,
        draft: StagingFolder,
        schema: pa.Schema,
        files: FilesToWrite,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
    ) -> None:
        """Write more files. No other rank takes part."""
        partitions: dict[int, str] = {}
        runs: list[str] = []

        def named() -> Iterator[tuple[str, TableProducer]]:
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
        parts = parquet_writer.write_files(
            ctx, draft, schema, todo, allowance, on_rows, bool(partitions)
        )
        self.partitions |= {partition: parts[name] for partition, name in partitions.items()}
        self.runs += [parts[name] for name in runs]


def complete_manifest(
    draft: StagingFolder, shares: Sequence[WrittenParts], partitioning: Partitioning | None
) -> ManifestFile:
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
    keys = [PartitionKey(name, str(schema[find_column(schema, name)].type)) for name in names]
    rows = sum(part.rows for part in files)
    return ManifestFile(Manifest(HASH_VERSION, keys, len(files), rows, files), schema)


def _run_name(rank: int, index: int) -> str:
    return f"part-{rank:05}-{index:05}.parquet"


def _one_schema(shares: Sequence[WrittenParts]) -> pa.Schema:
    known = [(rank, share.schema) for rank, share in enumerate(shares) if share.schema is not None]
    if not known:
        raise ValueError("no rank has called write(), so the output has no schema")
    first, schema = known[0]
    for rank, other in known:
        schema = schemas.merge(schema, other, f"rank {first}", f"rank {rank}")
    return schema


def _empty_files(draft: StagingFolder, schema: pa.Schema, names: Iterable[str]) -> list[PartFile]:
    data = empty_file(schema, {})
    checksum = footer_checksum(read_footer_bytes(pa.BufferReader(data)))

    def one(name: str) -> PartFile:
        draft.put(name, data)
        return PartFile(name, 0, len(data), checksum)

    return each(one, list(map(draft.stored_name, names)))


class ParquetFolderWriter:
    """An output folder that all ranks enter together, `write` their files in, and `commit`."""

    def __init__(
        self,
        ctx: Context,
        folder: str | os.PathLike[str],
        overwrite: bool = False,
        filesystem: Any = None,
        inputs: Sequence[FileListing] = (),
    ) -> None:
        self._ctx, self._folder = ctx, folder
        self._conflict: WriteConflict | None = None
        self._policy = OverwritePolicy(TABLE_FORMAT, overwrite, inputs)
        self._filesystem = filesystem
        self._written = WrittenParts()
        self._partitioning: Partitioning | None = None

    def __enter__(self) -> Self:
        def describe(
            draft: StagingFolder, shares: list[WrittenParts | WriteConflict]
        ) -> ManifestFile:
            written = []
            for share in shares:
                if isinstance(share, WriteConflict):
                    raise share
                written.append(share)
            return complete_manifest(draft, written, self._partitioning)

        self._publication = folder_committer(
            self._ctx, self._folder, self._policy, self._filesystem, describe
        ).__enter__()
        self._draft = self._publication.staging
        return self

    def write(
        self,
        schema: pa.Schema,
        files: FilesToWrite,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
    ) -> None:
        """Write this rank's files, several at once, reserving at most ``allowance`` host bytes.

        ``files`` is advanced by the writing threads, one at a time, each when it has nothing to do.
        The tables are closed. It may be called again, but not by two threads at once.
        """
        try:
            self._written.add(self._ctx, self._draft, schema, files, allowance, on_rows)
        except WriteConflict as conflict:
            # `commit` raises it on all ranks. Until then, they need this one to run its plan.
            self._conflict = conflict
            for _ in files:
                pass
        except FileNotFoundError:
            if self._ctx.size == 1 or self._draft.exists():
                raise
            # Another rank removed the draft, and its error is the one to report.
            self._ctx.communicator.check()
            raise RankFailed(0, f"gave up writing {self._publication.label}") from None

    def commit(self, partitioning: Partitioning | None) -> None:
        """Publish what all ranks wrote. On return the output is there for each of them."""
        self._partitioning = partitioning
        self._publication.commit(self._conflict or self._written)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._publication.__exit__(kind, error, trace)
