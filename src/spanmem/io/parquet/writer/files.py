"""Writes tables into Parquet files, on several threads, within the budgets."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from operator import length_hint

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.commit.staging import StagingFolder
from spanmem.io.listing.manifest import PartFile
from spanmem.io.parquet.metadata.footer_bytes import footer_checksum, read_footer_bytes
from spanmem.io.parquet.writer.arrow_writer import ArrowFileWriter, DictionaryChooser
from spanmem.io.parquet.writer.compression import CODECS
from spanmem.io.parquet.writer.encoding.choice import EncodingChooser
from spanmem.io.parquet.writer.encoding.leaves import NeedsPyarrow
from spanmem.io.parquet.writer.footer import FileTemplate
from spanmem.io.parquet.writer.kernel_writer import KernelFileWriter
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime
from spanmem.table import schemas
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table
from spanmem.threads import ThreadPool

MiB = 1 << 20
_COPIES = 3
"""The copies of a row group that pyarrow holds: in the host tier, encoded, and compressed."""
_KERNEL_COPIES = 5
"""How many times a row group's size the kernels may hold, before they cut it."""
_GOOD_GROUP_BYTES = 16 * MiB
_MAX_GROUP_BYTES = 64 * MiB
_MAX_GPU_GROUP_BYTES = 128 * MiB
_MAX_GPU_ENCODERS = 8
KERNELS_FROM_BYTES = 8 * MiB
"""The smallest row group that repays loading the kernels. Eight times as much in all does too."""

TableProducer = Callable[[int], Iterable[Table]]
"""A function that gives a file's rows, in tables of about the bytes that it is asked for."""
_CreateSink = Callable[[str], AbstractContextManager[pa.NativeFile]]


@dataclass(frozen=True)
class WriteOptions:
    """How some files are written."""

    allowance: int
    """The host bytes that encoding may take. That sets the threads, and the row groups' size."""
    compression: str = "snappy"
    alike: bool = False
    """Whether any one file is a fair sample of all, as hash partitions are."""
    on_rows: Callable[[int], None] | None = None
    """Is told the number of rows in each row group that has been written."""


@dataclass(frozen=True)
class _WritePlan:
    """How many files are encoded at once, in row groups of what size, and by which writer."""

    encoders: int
    group_bytes: int
    reserved_bytes: int
    """The host bytes that are kept free for pyarrow."""
    template: FileTemplate | None
    """It is None if the kernels cannot write the files, for `reason_for_pyarrow`."""
    reason_for_pyarrow: str


def write_files(
    ctx: Context,
    staging: StagingFolder,
    schema: pa.Schema,
    files: Iterable[tuple[str, TableProducer]],
    options: WriteOptions,
) -> dict[str, PartFile]:
    """Write each named file durably, and return their entries for the manifest, by name.

    Each thread takes a file when it is ready for it.
    """
    runtime = ctx.runtime
    plan = _plan_write(runtime, schema, length_hint(files, runtime.cores.count), options)
    queue = _FileWriteQueue(runtime, staging, schema, files, plan, options)
    # There are twice as many threads as encoders, so that one encodes while a file becomes durable.
    with (
        closing(ctx.memory.reserve(plan.reserved_bytes, "host")),
        staging.streams(ctx, plan.encoders) as create,
        ThreadPool("write", 2 * plan.encoders) as pool,
    ):
        try:
            workers = [pool.submit(queue.write_until_empty, create) for _ in range(pool.count)]
            for worker in workers:
                with runtime.recorder.span("idle", "the writers"):
                    worker.result()
        except BaseException:
            queue.failed.set()
            raise
    return queue.written


def _plan_write(
    runtime: Runtime, schema: pa.Schema, file_count: int, options: WriteOptions
) -> _WritePlan:
    template, reason = None, "a small file"
    try:
        template = FileTemplate(schema)
    except NeedsPyarrow as error:
        reason = str(error)

    smallest_budget = min(pool.budget for pool in runtime.memory.pools.values())
    allowance = min(options.allowance, _COPIES * (smallest_budget // 4))
    max_encoders, max_group_bytes = min(runtime.cores.count, file_count), _MAX_GROUP_BYTES
    if template and runtime.gpu:
        allowance = min(allowance, runtime.working_bytes(Tier.DEVICE) // 4)
        max_encoders, max_group_bytes = min(max_encoders, _MAX_GPU_ENCODERS), _MAX_GPU_GROUP_BYTES
    encoders = max(min(allowance // (_COPIES * _GOOD_GROUP_BYTES), max_encoders), 1)
    group_bytes = max(min(allowance // (_COPIES * encoders), max_group_bytes), 1)
    pyarrow_group_bytes = min(group_bytes // 2, KERNELS_FROM_BYTES) if template else group_bytes
    return _WritePlan(
        encoders=encoders,
        group_bytes=group_bytes,
        reserved_bytes=encoders * (_COPIES - 1) * pyarrow_group_bytes,
        template=template,
        reason_for_pyarrow=reason,
    )


class _FileWriteQueue:
    """The files that are left to write, of which several threads each take the next."""

    def __init__(
        self,
        runtime: Runtime,
        staging: StagingFolder,
        schema: pa.Schema,
        files: Iterable[tuple[str, TableProducer]],
        plan: _WritePlan,
        options: WriteOptions,
    ) -> None:
        self.written: dict[str, PartFile] = {}
        self.failed = threading.Event()
        """An event that stops every thread after its current row group."""
        self._runtime = runtime
        self._recorder = runtime.recorder
        self._staging = staging
        self._schema = schema
        self._plan = plan
        self._options = options
        self._files = iter(files)
        self._files_lock = threading.Lock()
        self._encoder_slots = threading.Semaphore(plan.encoders)
        self._shared_encodings = EncodingChooser(len(plan.template.leaves) if plan.template else 0)
        self._shared_dictionaries = DictionaryChooser()
        self._small_file_bytes = 0
        # A reader builds one dictionary a row group, which small codes may not be able to index.
        has_small_codes = _has_small_codes(PhysicalLayout(schema.types))
        self._min_group_bytes = 0 if has_small_codes else plan.group_bytes // 2

    def write_until_empty(self, create: _CreateSink) -> None:
        """Write files on this thread, until none is left or some thread has failed."""
        try:
            while not self.failed.is_set() and self._write_next(create):
                pass
        except BaseException:
            self.failed.set()
            raise

    def _write_next(self, create: _CreateSink) -> bool:
        """Write one file, or return False if none is left."""
        # The slot is released first, so that another thread encodes while this file is closed.
        with ExitStack() as until_durable, self._encoder_slots:
            with self._files_lock:
                file = None if self.failed.is_set() else next(self._files, None)
            if file is None:
                return False
            name, produce = file
            stored_name = self._staging.stored_name(name)
            groups = self._row_groups(produce(self._plan.group_bytes))
            until_durable.enter_context(self._recorder.span("write", "opening and closing"))
            sink = until_durable.enter_context(create(stored_name))
            rows = self._encode(sink, groups)
            del file, produce, groups
        self.written[name] = _describe_part(self._staging, stored_name, rows)
        return True

    def _encode(self, sink: pa.NativeFile, groups: Iterator[list[RecordBatch]]) -> int:
        """Write row groups as one Parquet file, and return their number of rows."""
        rows = 0
        group = next(groups, [])
        with ExitStack() as stack:
            writer = self._open_writer(sink, sum(batch.nbytes for batch in group), stack)
            while group and not self.failed.is_set():
                group_rows = sum(batch.rows for batch in group)
                with self._recorder.phase("write"):
                    writer.write(group)
                rows += group_rows
                if self._options.on_rows:
                    self._options.on_rows(group_rows)
                group = next(groups, [])
            writer.finish()
        return rows

    def _open_writer(
        self, sink: pa.NativeFile, first_group_bytes: int, stack: ExitStack
    ) -> KernelFileWriter | ArrowFileWriter:
        """Choose the writer for a file. ``stack`` is closed when the file has been written."""
        plan, options = self._plan, self._options
        on_write = partial(self._staging.start_flush, sink)
        if plan.template and self._repays_kernels(first_group_bytes):
            compute_tier = self._runtime.memory.compute_tier
            own_encodings = EncodingChooser(len(plan.template.leaves))
            return KernelFileWriter(
                self._runtime,
                sink,
                plan.template,
                chooser=self._shared_encodings if options.alike else own_encodings,
                codec=CODECS[options.compression],
                max_bytes=_KERNEL_COPIES * plan.group_bytes,
                max_nvcomp_bytes=self._runtime.working_bytes(compute_tier) // (2 * plan.encoders),
                on_write=on_write,
            )
        writer = ArrowFileWriter(
            sink,
            self._schema,
            chooser=self._shared_dictionaries if options.alike else DictionaryChooser(),
            compression=options.compression,
            reason=plan.reason_for_pyarrow,
            on_write=on_write,
        )
        stack.callback(writer.abandon)
        return writer

    def _repays_kernels(self, first_group_bytes: int) -> bool:
        """Say whether a file is large, or follows so many small ones that the output is."""
        if first_group_bytes >= min(KERNELS_FROM_BYTES, self._min_group_bytes):
            return True
        self._small_file_bytes += first_group_bytes  # A lost update only delays the change.
        return self._small_file_bytes >= 8 * KERNELS_FROM_BYTES

    def _row_groups(self, pieces: Iterable[Table]) -> Iterator[list[RecordBatch]]:
        """Gather tables' batches into row groups that are large enough, and close the tables."""
        batches, nbytes = list[RecordBatch](), 0
        for piece in pieces:
            if len(piece):
                fault = schemas.difference(self._schema, piece.schema, "the output", "a table")
                if fault:
                    raise ValueError(f"the schemas disagree: {fault}")
                batches += [batch for batch in piece.record_batches() if batch.rows]
                nbytes += sum(map(_held_bytes, piece.record_batches()))
            piece.close()
            if batches and nbytes >= self._min_group_bytes:
                yield batches
                batches, nbytes = [], 0
        if batches:
            yield batches


def _held_bytes(batch: RecordBatch) -> int:
    """Return a batch's size with its dictionaries, whether they are decoded or copied."""
    return max(batch.nbytes, batch.stored_bytes + sum(map(_held_bytes, batch.dictionaries)))


def _describe_part(staging: StagingFolder, name: str, rows: int) -> PartFile:
    """Return the manifest's entry for a file that has been written."""
    with (staging.folder / name).open() as file:
        return PartFile(name, rows, file.size(), footer_checksum(read_footer_bytes(file)))


def _has_small_codes(layout: PhysicalLayout) -> bool:
    """Say whether any dictionary, at any depth, has codes of fewer than 32 bits."""

    def within(node: LayoutNode) -> bool:
        small = node.arrow_layout is ArrowLayout.DICTIONARY and node.type.bit_width < 32
        return small or any(map(within, node.children))

    return any(map(within, layout.columns))
