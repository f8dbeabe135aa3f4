"""A damaged footer is `DamagedData`: never the end of the process, and never fewer rows."""

import subprocess
import sys
from pathlib import Path

import fsspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.opening import open_ipc, open_parquet
from spanmem.io.parquet.reader.budget import KERNELS_FROM_BYTES
from tests.io.sources import read_all

TABLE = pa.table({"n": [1, 2, 3, 4], "s": [["a"], [], None, ["b", "c"]]})


def write_ipc(path, new=pa.ipc.new_file):
    with new(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE, 2)


def flip_each_bit(path, stride):
    """Read the file with a bit of its footer flipped, for every ``stride``-th bit."""
    whole, is_parquet = path.read_bytes(), path.suffix == ".parquet"
    trailer = 8 if is_parquet else 10
    start = len(whole) - trailer - int.from_bytes(whole[-trailer:][:4], "little")
    refused = 0
    with sm.init(device="cpu") as ctx:
        for bit in range(8 * start, 8 * len(whole), stride):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            try:
                source = open_parquet(path) if is_parquet else open_ipc(path)
                assert source.rows in (None, 4) and len(read_all(ctx, source)) == 4, bit
                if is_parquet:
                    read_all(ctx, open_parquet(path, ["n"], pc.field("n").is_valid()))
            except sm.DamagedData:
                refused += 1
    assert refused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_flipped_bits_never_end_the_process_or_lose_rows(tmp_path, name):
    path = tmp_path / name
    if name == "a.arrow":
        write_ipc(path)
    else:
        pq.write_table(TABLE, path, row_group_size=2, store_schema=False)
    command = [sys.executable, "-m", "tests.io.parquet.test_footers", str(path), "11"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr


def test_a_stream_that_is_cut_or_goes_on_is_damaged(ctx, tmp_path):
    path = tmp_path / "a.arrows"
    write_ipc(path, pa.ipc.new_stream)
    whole = path.read_bytes()
    last_batch = whole.rindex(b"\xff\xff\xff\xff", 0, -8)
    for damaged, words in ((whole[:last_batch], "end-of-stream"), (whole * 2, "goes on")):
        path.write_bytes(damaged)
        with pytest.raises(sm.DamagedData, match=words):
            read_all(ctx, open_ipc(path))


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("write", [pl.DataFrame.write_ipc, pl.DataFrame.write_ipc_stream])
def test_the_checks_pass_what_polars_writes(ctx, tmp_path, write, rows):
    frame = pl.from_arrow(TABLE).with_columns(c=pl.lit("x", pl.Categorical)).head(rows)
    write(frame, tmp_path / "a.arrow", compression="zstd")
    assert read_all(ctx, open_ipc(tmp_path)).to_pylist() == frame.to_dicts()


@pytest.mark.parametrize(("columns", "most"), [(3, 1), (3000, 2)])
def test_a_footer_takes_at_most_two_reads(monkeypatch, tmp_path, columns, most):
    from fsspec.implementations.memory import MemoryFile

    system, path, reads = fsspec.filesystem("memory"), f"{tmp_path}/a.parquet", []
    pq.write_table(pa.table({f"c{i}": [i] for i in range(columns)}), path, filesystem=system)
    read = MemoryFile.read
    monkeypatch.setattr(MemoryFile, "read", lambda *given: reads.append(1) or read(*given))
    assert open_parquet(path, filter=pc.field("c1") > 0, filesystem=system).nbytes
    assert len(reads) == most
    system.rm(path)


if __name__ == "__main__":
    KERNELS_FROM_BYTES["cpu"] = 0
    flip_each_bit(Path(sys.argv[1]), int(sys.argv[2]))
