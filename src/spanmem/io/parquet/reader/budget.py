"""Divides a read's allowance of memory among the threads that decode, and sizes their batches."""

import math
from dataclasses import dataclass, replace

import numpy as np

from spanmem.context import Context
from spanmem.io.parquet.decoder.costs import DecodingLimits, slot_bytes
from spanmem.io.parquet.decoder.kernels import KERNELS
from spanmem.io.parquet.decoder.leaves import PagedColumn, leaf_table_of
from spanmem.io.parquet.reader.open_file import OpenParquetFile
from spanmem.io.scan import reading
from spanmem.memory.buffer import Tier

MiB = 1 << 20
KERNELS_FROM_BYTES = {"cpu": 64 * MiB, "cuda": MiB}
"""The smallest read that repays loading the kernels. pyarrow decodes a smaller one."""
_ONCE_LOADED = 1 / 16
"""The share of that size from which a CPU's kernels are the faster, once they are loaded."""

_COLUMN_BYTES = 3 * MiB
"""What pyarrow holds for a column: a page as stored, the same decompressed, and a dictionary."""
_MIN_BATCH_BYTES = 4 * MiB
_MIN_REMOTE_BATCH_BYTES = 32 * MiB  # since each batch takes a request of its own
_FULLNESS = 0.85  # of a batch, by the estimate

_MIN_COLUMN_BYTES = 16 << 10
"""The least that a column should have in a batch, or its Python would take most of the time."""
_BAND_COLUMN_BYTES = 64 << 10
_MIN_BAND_WIDTH = 32

_MIN_BATCHES_A_THREAD = 3
"""The kernels' working memory, in batches: the batch, and its pages as stored and decompressed."""
_MAX_BATCHES_A_THREAD = 8
_GPU_THREADS = 4  # so that the bus is busy with one batch while the others are decoded
# A batch costs the host about as long as 150 MB take to cross the bus, so they are few and large.
_MIN_GPU_BATCH_BYTES = 1024 * MiB
_MAX_GPU_BATCH_BYTES = 2048 * MiB  # which 32-bit offsets can count
_GOOD_GPU_BATCH_BYTES = 512 * MiB
_SMALL_GPU_BATCH_BYTES = 128 * MiB


@dataclass(frozen=True)
class DecodingBudget:
    """What each of the ``threads`` of a read may hold."""

    threads: int
    task_bytes: int
    """How much a thread takes at a time of row groups that are small, by the plan's estimate."""
    batch_bytes: int
    """The size of the batches that pyarrow decodes."""
    batch_copies_bytes: int
    """What those take while they are converted, filtered and imported."""
    max_page_bytes: int
    """The most that pyarrow may hold in pages."""
    reserved_bytes: int
    """The host memory that is reserved from the start. A thread reserves more as it needs to."""
    kernel_limits: DecodingLimits | None = None
    """None if the read does not use the kernels."""
    staging_bytes: int = 0
    """The pinned memory through which all threads load a GPU."""
    joins_runs: bool = False
    """Whether row groups that lie apart are worth trying as one batch."""


def band_width(columns: int, batch_bytes: int) -> int:
    """Return how many of a table's columns pyarrow decodes together, so that time stays linear."""
    if columns * _MIN_COLUMN_BYTES <= batch_bytes:
        return max(columns, 1)
    return max(batch_bytes // _BAND_COLUMN_BYTES, _MIN_BAND_WIDTH)


def divide_allowance(
    ctx: Context, first_file: OpenParquetFile, sizes: list[float], allowance: int
) -> DecodingBudget:
    """Plan a read of row groups of these decoded sizes, within an ``allowance`` of host memory.

    The other files are expected to be like the first. Any that is not is still read correctly.
    """
    cores = ctx.runtime.cores.count
    columns: list[PagedColumn] = []
    is_loaded = ctx.device == "cpu" and KERNELS.is_loaded_on_cpu
    kernels_from_bytes = KERNELS_FROM_BYTES[ctx.device] * (_ONCE_LOADED if is_loaded else 1)
    if sum(sizes) >= kernels_from_bytes and first_file.stored:
        columns, _ = first_file.paged_columns()
    if not columns:
        return _for_pyarrow(ctx, first_file, sizes, allowance, cores)
    return _for_kernels(ctx, first_file, columns, sizes, allowance)


def _for_pyarrow(
    ctx: Context, file: OpenParquetFile, sizes: list[float], allowance: int, max_threads: int
) -> DecodingBudget:
    plan, total_bytes = file.plan, sum(sizes)
    batch_copies = 3 if plan.predicate else 2
    stored_columns = sum(name not in plan.constants for name in file.needed)
    page_bytes = int(min(stored_columns * _COLUMN_BYTES, 2 * max(sizes)))

    # Smaller batches are worth it to keep each core busy, down to a point.
    is_remote = any(plan.listing.files[index].place.system for index in plan.widths)
    min_batch_bytes = _MIN_REMOTE_BATCH_BYTES if is_remote else _MIN_BATCH_BYTES
    core_bytes = min(allowance // max_threads - page_bytes, int(total_bytes))
    good_batch_bytes = max(core_bytes // batch_copies, min_batch_bytes)
    batch_bytes = reading.batch_bytes_within(ctx, min(good_batch_bytes, allowance // batch_copies))

    batch_copies_bytes = batch_copies * int(min(batch_bytes, total_bytes))
    thread_bytes = batch_copies_bytes + page_bytes + 1
    threads = max(min(allowance // thread_bytes, max_threads, len(sizes)), 1)
    share = allowance // threads
    return DecodingBudget(
        threads=threads,
        task_bytes=_task_bytes(len(file.needed), batch_bytes),
        batch_bytes=batch_bytes,
        batch_copies_bytes=batch_copies_bytes,
        max_page_bytes=max(share - batch_copies_bytes, share // 2),
        reserved_bytes=min(thread_bytes, allowance),
    )


def _task_bytes(columns: int, batch_bytes: float) -> int:
    """Give each band of a wide table's columns a batch's worth."""
    bands = -(-columns // band_width(columns, int(batch_bytes)))
    return int(_FULLNESS * batch_bytes * bands)


def _for_kernels(
    ctx: Context,
    file: OpenParquetFile,
    columns: list[PagedColumn],
    sizes: list[float],
    allowance: int,
) -> DecodingBudget:
    """The kernels take their memory from the pools as they go, so nothing is reserved for them."""
    runtime = ctx.runtime
    narrowing, batches_a_thread = _row_ratios(file, columns)
    total_bytes = int(sum(sizes) * narrowing)
    max_threads = runtime.cores.count
    compute_allowance, staging_bytes = allowance, 0
    if runtime.gpu:
        # A device holds no other part of the read, so the kernels get a larger share of it.
        share = allowance / runtime.working_bytes(Tier.HOST)
        compute_allowance = int(min(3 * share, 0.5) * runtime.working_bytes(Tier.DEVICE))
        staging_bytes = min(allowance // 2, total_bytes)
        allowance -= staging_bytes

    all_batches_bytes = int(compute_allowance / batches_a_thread)
    is_all_paged = len(columns) == len(file.needed) and not file.plan.predicate
    if runtime.gpu and is_all_paged:
        max_threads = _GPU_THREADS
        largest = min(_MAX_GPU_BATCH_BYTES, runtime.operator_budget // 2)
        largest = min(largest, _overlapping_batch_bytes(all_batches_bytes))
        batches = max(math.ceil(total_bytes / (_FULLNESS * largest)), max_threads)
        even_bytes = int((total_bytes / batches + max(sizes) * narrowing) / _FULLNESS)
        batch_bytes = min(max(even_bytes, _MIN_GPU_BATCH_BYTES), largest)
    else:  # The host's cores have work to do.
        core_bytes = all_batches_bytes // max_threads
        min_batch_bytes = _MIN_REMOTE_BATCH_BYTES if file.file.place.system else _MIN_BATCH_BYTES
        good_batch_bytes = max(core_bytes, min_batch_bytes, int(max(sizes) * narrowing))
        batch_bytes = reading.batch_bytes_within(ctx, good_batch_bytes)
    batch_bytes = max(min(batch_bytes, all_batches_bytes), 1)
    fitting = all_batches_bytes // batch_bytes
    threads = max(min(fitting, max_threads, len(sizes)), 1)

    limits = DecodingLimits(
        batch_bytes=batch_bytes,
        scratch_bytes=max(compute_allowance // threads - batch_bytes, 2),
        host_bytes=max(allowance // threads, 1),
    )
    return replace(
        _for_pyarrow(ctx, file, sizes, allowance // threads, max_threads=1),
        threads=threads,
        task_bytes=int(_task_bytes(len(file.needed), batch_bytes) / narrowing),
        reserved_bytes=0,
        kernel_limits=limits,
        staging_bytes=staging_bytes,
        joins_runs=is_all_paged and not any(column.categories for column in columns),
    )


def _overlapping_batch_bytes(all_batches_bytes: int) -> int:
    """Return the largest batch of which three fit, or else two, so that loads overlap decoding."""
    for_two, for_three = all_batches_bytes // 2, all_batches_bytes // 3
    return max(for_three, min(for_two, _GOOD_GPU_BATCH_BYTES), _SMALL_GPU_BATCH_BYTES)


def _row_ratios(file: OpenParquetFile, columns: list[PagedColumn]) -> tuple[float, float]:
    """Measure the rows of a file's largest row group, as the kernels decode them.

    Return their size over the plan's estimate, which is Arrow's, and the working memory that they
    need over their size. A batch that outgrew its working memory would be read twice.
    """
    footer, leaves = file.footer(), leaf_table_of(tuple(columns))
    largest = int(np.argmax(footer.rows))
    values, plain_bytes, stored_bytes = (
        footer.chunks[name][largest, leaves.file_leaves]
        for name in ("num_values", "total_uncompressed_size", "total_compressed_size")
    )
    decoded = leaves.decoded_bytes(np.arange(len(leaves)), values, plain_bytes).sum(dtype=float)
    scratch = (stored_bytes + plain_bytes + values * slot_bytes(leaves)).sum(dtype=float)
    batches = np.clip(1 + scratch / max(decoded, 1), _MIN_BATCHES_A_THREAD, _MAX_BATCHES_A_THREAD)

    paged_bytes = decoded / max(footer.rows[largest], 1)
    all_bytes = file.plan.row_bytes(file.index, file.needed)
    other_bytes = all_bytes - file.plan.row_bytes(file.index, [column.name for column in columns])
    return float(max(paged_bytes + other_bytes, 1) / max(all_bytes, 1)), float(batches)
