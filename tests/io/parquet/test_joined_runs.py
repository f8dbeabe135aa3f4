"""Row groups that lie apart, in one file or in several, are decoded as one batch."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.device import arrays
from spanmem.io.filesystems.disk_reads import FILE_STRIDE, DiskFile, DiskFiles
from spanmem.io.filesystems.paths import InputFile, locate
from spanmem.io.opening import open_parquet
from tests.io.parquet.kernels import decoded, kernels_from
from tests.io.sources import read_all, tables_of

NUMBERS = np.arange(4000)
ROWS = pa.table(
    {
        "n": pa.array(NUMBERS, mask=NUMBERS % 7 == 0),
        "word": [f"w{n % 3 + n // 1000}" for n in NUMBERS],
        "text": [f"row {n}" for n in NUMBERS],
        "list": [[n] * (n % 3) for n in NUMBERS],
    }
)


def write_parts(folder, count):
    size = len(ROWS) // count
    for number in range(count):
        codec = ["snappy", "none", "zstd"][number % 3]
        path, part = folder / f"{number}.parquet", ROWS.slice(number * size, size)
        pq.write_table(part, path, row_group_size=size // 2, compression=codec)


@pytest.mark.parametrize(("files", "batches"), [(4, 1), (40, 2)])
def test_small_files_share_a_batch(ctx, tmp_path, files, batches):
    write_parts(tmp_path, files)
    assert decoded(ctx, tmp_path).to_pydict() == ROWS.to_pydict()
    with kernels_from(0):
        assert len(list(tables_of(ctx, open_parquet(tmp_path)))) == batches


def test_row_groups_with_gaps_between_them_share_a_batch(ctx, tmp_path):
    write_parts(tmp_path, 4)
    source, chosen = open_parquet(tmp_path), [0, 3, 4, 7]
    groups = [source.plan.row_groups[number] for number in chosen]
    with kernels_from(0):
        ((_, table),) = source.read_groups(ctx, groups, ctx.memory.host_budget // 4)
    wanted = pa.concat_tables(ROWS.slice(500 * number, 500) for number in chosen)
    assert table.to_arrow().to_pydict() == wanted.to_pydict()


@pytest.mark.parametrize("names", [["text", "n", "word", "list"], ["n", "word", "list"]])
def test_files_that_store_their_columns_otherwise_are_read_apart(ctx, tmp_path, names):
    write_parts(tmp_path, 4)
    pq.write_table(ROWS.slice(1000, 1000).select(names), tmp_path / "1.parquet")
    found = decoded(ctx, tmp_path)
    assert found.drop_columns("text").to_pydict() == ROWS.drop_columns("text").to_pydict()
    assert found["text"].null_count == (0 if "text" in names else 1000)


def test_the_damaged_file_of_a_batch_is_named(ctx, tmp_path):
    write_parts(tmp_path, 4)
    path = tmp_path / "2.parquet"
    path.write_bytes(b"PAR1" + b"\xff" * 20 + path.read_bytes()[24:])
    with pytest.raises(sm.DamagedData, match=r"2\.parquet .* 'n' in row group 0"):
        decoded(ctx, tmp_path)


def test_a_file_that_was_replaced_by_one_of_its_size_is_noticed(ctx, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": [1]}), path)
    source, size = open_parquet(path), path.stat().st_size
    pq.write_table(pa.table({"n": [2]}), path)
    assert path.stat().st_size == size
    with pytest.raises(sm.DamagedData, match="has changed since it was opened"):
        read_all(ctx, source)
    assert read_all(ctx, open_parquet(path))["n"].to_pylist() == [2]


def test_reads_that_do_not_wait_span_files_and_give_their_descriptors_back(tmp_path):
    contents = [os.urandom(5000) for _ in range(4)]
    found = np.zeros(400, np.uint8)
    positions = np.array([0, 4900, 2 * FILE_STRIDE + 7, 3 * FILE_STRIDE])
    with ExitStack() as stack:
        files = []
        for number, data in enumerate(contents):
            (tmp_path / str(number)).write_bytes(data)
            file = DiskFile(InputFile(locate(tmp_path / str(number)), len(data)), lanes=16)
            files.append(stack.enter_context(closing(file)))
        descriptors = len(os.listdir("/proc/self/fd"))
        targets = arrays.address_of(found) + 100 * np.arange(4)
        DiskFiles(files).start_reading(positions, targets, np.full(4, 100))()
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    first, _, third, last = contents
    assert found.tobytes() == first[:100] + first[4900:] + third[7:107] + last[:100]


def test_the_text_of_a_tiny_table_is_coded(ctx, tmp_path):
    rows = pa.table({"name": ["b", "a", "é", "a"], "n": range(4), "note": ["x", None, "y", ""]})
    pq.write_table(rows, tmp_path / "a.parquet")
    (table,) = tables_of(ctx, open_parquet(tmp_path))
    assert table.record_batches()[0].layout.code_widths == (1, 0, 0)
    assert table.to_arrow() == rows


def test_reading_a_tiny_table_does_not_import_pandas(tmp_path):
    pq.write_table(pa.table({"name": ["b", "a"], "n": [1, 2]}), tmp_path / "a.parquet")
    program = (
        "import sys, spanmem as sm; sm.init(device='cpu');"
        "assert sm.read_parquet(sys.argv[1]).persist().count() == 2;"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
