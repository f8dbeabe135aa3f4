"""Writes a folder of Parquet files, with its manifest, from all ranks together."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Self

import pyarrow as pa

from spanmem.context import Context
from spanmem.errors import RankFailed
from spanmem.io.commit.committer import folder_committer
from spanmem.io.commit.object_store import WriteConflict
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.filesystems.paths import map_on_threads
from spanmem.io.listing.file_listing import FileListing
from spanmem.io.listing.manifest import (
    TABLE_FORMAT,
    Manifest,
    PartFile,
    PartitionKey,
    part_name,
)
from spanmem.io.listing.partitioning import Partitioning
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.writer.files import TableProducer, WriteOptions, write_files
from spanmem.io.parquet.writer.manifest_file import ManifestFile
from spanmem.io.parquet.writer.options import empty_file
from spanmem.table import schemas
from spanmem.table.kernels.hash import HASH_VERSION
from spanmem.table.schemas import find_column

FilesToWrite = Iterable[tuple[int | None, TableProducer]]
"""The files to write: each one's partition, or None where the output has no keys, and its rows."""


@dataclass
class WrittenParts:
    """The files that one rank has written into a staging folder. It can be pickled.

    A partitioned output has them in ``partitions``, by number. Any other has them in ``runs``, in
    the order of their rows.
    """

    schema: pa.Schema | None = None
    partitions: dict[int, PartFile] = field(default_factory=dict)
    runs: list[PartFile] = field(default_factory=list)

    def add(
        self,
        ctx: Context,
        staging: StagingFolder,
        schema: pa.Schema,
        files: FilesToWrite,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
        compression: str = "snappy",
    ) -> None:
        """Write more files, and record them. No other rank takes part."""
        partition_names: dict[int, str] = {}
        run_names: list[str] = []

        def with_names() -> Iterator[tuple[str, TableProducer]]:
            for partition, producer in files:
                if partition is None:
                    name = _unpartitioned_name(ctx.rank, len(self.runs) + len(run_names))
                    run_names.append(name)
                elif partition in partition_names or partition in self.partitions:
                    raise ValueError(f"partition {partition} was given twice")
                else:
                    name = part_name(partition)
                    partition_names[partition] = name
                yield name, producer

        self.schema = schema
        unread = with_names()
        first = list(islice(unread, 1))  # It tells whether the files are partitions, and so alike.
        # A list stays a list, so that the writer knows how many files there are.
        named = [*first, *unread] if isinstance(files, Sequence) else chain(first, unread)
        options = WriteOptions(allowance, compression, alike=bool(partition_names), on_rows=on_rows)
        parts = write_files(ctx, staging, schema, named, options)
        self.partitions |= {partition: parts[name] for partition, name in partition_names.items()}
        self.runs += [parts[name] for name in run_names]


def complete_manifest(
    staging: StagingFolder, shares: Sequence[WrittenParts], partitioning: Partitioning | None
) -> ManifestFile:
    """Write the empty files that no rank wrote, and return the manifest of all the files.

    ``shares`` are the ranks' files, in rank order.
    """
    schema = _merged_schema(shares)
    runs = [part for share in shares for part in share.runs]
    parts = {number: part for share in shares for number, part in share.partitions.items()}
    count = partitioning.partitions if partitioning else 0
    if len(parts) < sum(len(share.partitions) for share in shares):
        raise ValueError("two ranks wrote the same partition")
    if (partitioning and runs) or not all(0 <= number < count for number in parts):
        raise ValueError(f"the files that were written do not fit {partitioning}")

    keys = []
    if partitioning:
        missing = [number for number in range(count) if number not in parts]
        empty_parts = _write_empty_files(staging, schema, map(part_name, missing))
        parts |= zip(missing, empty_parts, strict=True)
        files = [parts[number] for number in range(count)]
        for name in partitioning.keys:
            key_type = schema[find_column(schema, name)].type
            keys.append(PartitionKey(name, str(key_type)))
    else:
        files = runs or _write_empty_files(staging, schema, [_unpartitioned_name(0, 0)])
    manifest = Manifest(
        hash_version=HASH_VERSION,
        keys=keys,
        partitions=len(files),
        rows=sum(part.rows for part in files),
        files=files,
    )
    return ManifestFile(manifest, schema)


def _unpartitioned_name(rank: int, index: int) -> str:
    return f"part-{rank:05}-{index:05}.parquet"


def _merged_schema(shares: Sequence[WrittenParts]) -> pa.Schema:
    """Return the schema of the whole output. Raises if the ranks' schemas do not agree."""
    known = [(rank, share.schema) for rank, share in enumerate(shares) if share.schema is not None]
    if not known:
        raise ValueError("no rank has called write(), so the output has no schema")
    first, schema = known[0]
    for rank, other in known:
        schema = schemas.merge(schema, other, f"rank {first}", f"rank {rank}")
    return schema


def _write_empty_files(
    staging: StagingFolder, schema: pa.Schema, names: Iterable[str]
) -> list[PartFile]:
    data = empty_file(schema, {})
    checksum = footer_checksum(read_footer_bytes(pa.BufferReader(data)))

    def write_one(name: str) -> PartFile:
        staging.put(name, data)
        return PartFile(name, rows=0, bytes=len(data), footer_checksum=checksum)

    return map_on_threads(write_one, list(map(staging.stored_name, names)))


class ParquetFolderWriter:
    """Writes an output folder. All ranks enter it together, `write` their files, and `commit`."""

    def __init__(
        self,
        ctx: Context,
        folder: str | os.PathLike[str],
        overwrite: bool = False,
        filesystem: Any = None,
        inputs: Sequence[FileListing] = (),
        compression: str = "snappy",
    ) -> None:
        self._ctx = ctx
        self._folder = folder
        self._conflict: WriteConflict | None = None
        self._policy = OverwritePolicy(TABLE_FORMAT, overwrite, inputs)
        self._filesystem = filesystem
        self._compression = compression
        self._written = WrittenParts()
        self._partitioning: Partitioning | None = None

    def __enter__(self) -> Self:
        def describe(
            staging: StagingFolder, shares: list[WrittenParts | WriteConflict]
        ) -> ManifestFile:
            written = []
            for share in shares:
                if isinstance(share, WriteConflict):
                    raise share
                written.append(share)
            return complete_manifest(staging, written, self._partitioning)

        self._committer = folder_committer(
            self._ctx, self._folder, self._policy, self._filesystem, describe
        ).__enter__()
        self._staging = self._committer.staging
        return self

    def write(
        self,
        schema: pa.Schema,
        files: FilesToWrite,
        allowance: int,
        on_rows: Callable[[int], None] | None = None,
    ) -> None:
        """Write this rank's files, several at once, reserving at most ``allowance`` host bytes.

        The writing threads take ``files`` one at a time, each when it has nothing to do.
        The tables are closed. It may be called again, but not by two threads at once.
        """
        try:
            self._written.add(
                self._ctx, self._staging, schema, files, allowance, on_rows, self._compression
            )
        except WriteConflict as conflict:
            # `commit` raises it on all ranks. Until then, they need this one to run its plan.
            self._conflict = conflict
            for _ in files:
                pass
        except FileNotFoundError:
            if self._ctx.size == 1 or self._staging.exists():
                raise
            # Another rank removed the staging folder, and its error is the one to report.
            self._ctx.communicator.check()
            raise RankFailed(0, f"gave up writing {self._committer.label}") from None

    def commit(self, partitioning: Partitioning | None) -> None:
        """Publish what all ranks wrote. On return the output is there for each of them."""
        self._partitioning = partitioning
        self._committer.commit(self._conflict or self._written)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._committer.__exit__(kind, error, trace)
