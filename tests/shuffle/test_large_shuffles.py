"""Shuffles that outgrow their budgets, and 32 bits."""

import os
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from tests import oracle, watch

pytestmark = pytest.mark.slow

MiB = 1 << 20
CHUNK_ROWS = 1 << 17  # 4 MiB


def shuffle_counting_rows(ctx, mebibytes):
    """Row i is (i, 3i, 5i, 7i). Checks every row that arrives, and gives their number."""
    chunks, found = mebibytes // 4 // ctx.size, 0
    with sm.Shuffler(32) as s:
        for chunk in range(ctx.rank * chunks, (ctx.rank + 1) * chunks):
            rows = np.arange(chunk * CHUNK_ROWS, (chunk + 1) * CHUNK_ROWS)
            s.insert(sm.Table.from_arrow({f"x{m}": rows * m for m in (1, 3, 5, 7)}), "x1")
        s.finish()
        for partition in s.local_partitions:
            last = -1
            for piece in s.extract(partition):
                table = piece.to_arrow()
                rows = table["x1"].to_numpy()
                assert (np.diff(rows, prepend=last) > 0).all()
                assert (oracle.partitions_of_integers(rows, 32) == partition).all()
                assert all((table[f"x{m}"].to_numpy() == rows * m).all() for m in (3, 5, 7))
                last, found = rows[-1], found + len(rows)
    return found


@pytest.mark.alone
@pytest.mark.parametrize(
    ("ranks", "compress"),
    [(2, True), *(pytest.param(ranks, False, marks=pytest.mark.exhaustive) for ranks in (1, 4))],
)
def test_a_gibibyte_through_budgets_of_64_mebibytes(device, ranks, compress, tmp_path):
    def warm_up(ctx):
        """The codec's kernels are loaded, outside the budget, only once something spills."""
        shuffle_counting_rows(ctx, 192 if compress else 16)
        sm.barrier()
        ctx.runtime.memory.trim()
        return watch.resident(), ctx.stats()

    def job(ctx):
        rows = shuffle_counting_rows(ctx, 1024)
        sm.barrier()
        ctx.runtime.memory.collect()
        return rows, ctx.stats(), watch.resident("VmHWM"), watch.open_files_in(tmp_path)

    budgets = {"device_memory": "64MiB", "host_memory": "64MiB", "spill_dir": tmp_path}
    with sm.Session(ranks=ranks, device=device, compress=compress, **budgets) as session:
        idle, warm = zip(*session.run(warm_up), strict=True)
        with watch.card_growth() if device == "cuda" else nullcontext() as card:
            rows, stats, resident, files = zip(*session.run(job), strict=True)
    assert sum(rows) == 256 * CHUNK_ROWS
    assert not os.listdir(tmp_path) and not any(files)
    assert all(max(s.peak_device_bytes, s.peak_host_bytes) <= 64 * MiB for s in stats)
    early, saved = (
        sum(s.compressed_from_bytes - s.compressed_to_bytes for s in each) for each in (warm, stats)
    )
    kept = 1024 * MiB - (saved - early)
    assert 256 * MiB < kept < 512 * MiB if compress else kept == 1024 * MiB
    assert sum(s.spilled_to_disk_bytes for s in stats) >= kept - 128 * ranks * MiB
    assert sum(s.sent_bytes for s in stats) >= (kept - kept // ranks) * 0.99
    assert all(s.seconds["insert"] > 0 and s.seconds["extract"] > 0 for s in stats)
    assert all(
        peak - before < (64 + 100) * MiB for peak, before in zip(resident, idle, strict=True)
    )
    if card:
        assert 32 * MiB < card.peak <= ranks * 64 * MiB


@pytest.mark.parametrize(
    "type", [pa.string(), pytest.param(pa.list_(pa.uint8()), marks=pytest.mark.exhaustive)], ids=str
)
def test_a_partition_of_more_than_2_to_the_31_elements(device, type):
    def job(ctx):
        rows, length, total = 1024, 1 << 17, 0
        text = np.random.default_rng(0).integers(97, 123, rows * length, np.uint8)
        offsets = pa.array(np.arange(rows + 1, dtype=np.int32) * length)
        column = pa.ListArray.from_arrays(offsets, text)
        if type == pa.string():
            column = pa.StringArray.from_buffers(rows, offsets.buffers()[1], pa.py_buffer(text))
        with sm.Shuffler(2) as s:
            for _ in range(9):
                s.insert({"k": np.zeros(rows, int), "row": np.arange(rows), "v": column}, "k")
            s.finish()
            for piece in s.extract(ctx.rank):
                table = piece.to_arrow()
                assert table["v"].equals(pa.chunked_array([column]).take(table["row"]))
                total += len(table) * length
        return total

    found = sm.run(job, ranks=2, device=device, device_memory="4GiB", host_memory="3GiB")
    assert sorted(found) == [0, 18 << 27]


@pytest.mark.gpu
@pytest.mark.alone
def test_a_reservation_frees_memory_that_other_ranks_had_mapped():
    def reserve(ctx):
        ctx.state["room"] = ctx.memory.reserve(1.0)

    def job(ctx):
        shuffle_counting_rows(ctx, 256)
        return sum(
            len(m.handles) for m in ctx.comm_runtime.transfers._lanes["mapped"]._mirrors.values()
        )

    with sm.Session(ranks=2, device="cuda", device_memory="512MiB") as session:
        session.run(shuffle_counting_rows, 8)
        session.run(lambda ctx: ctx.runtime.memory.trim())
        idle = watch.card_used()
        assert all(session.run(job))
        assert watch.card_used() > idle + 256 * MiB
        session.run(reserve)
        assert watch.card_used() <= idle + 4 * MiB


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["switched off", "refused by the driver"])
def test_gpus_that_cannot_map_each_other_use_the_ring(how):
    def job(ctx):
        from spanmem.comm.lanes import mapped

        real = mapped.PeerSlabs
        mapped.PeerSlabs = lambda gpu, size, count: real(gpu, size + 1, count)
        return shuffle_counting_rows(ctx, 64)

    found = sm.run(job, ranks=2, device="cuda", map_device_memory=how != "switched off")
    assert sum(found) == 16 * CHUNK_ROWS
