import sys

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.shuffle.compression import ChunkCompressor
from tests import engines, oracle
from tests.hosts import Hosts

ROWS = 200_000


def rows_of(rank):
    keys = np.arange(rank * ROWS, (rank + 1) * ROWS)
    return pa.table({"k": keys, "v": keys % 7, "s": pa.array(["x", "yz"]).take(keys % 2)})


def shuffle(ctx):
    """Return the share of a rank's plain bytes that it received."""
    whole, before = pa.concat_tables(map(rows_of, range(ctx.size))), ctx.stats().received_bytes
    sm.barrier()
    homes, table = oracle.partitions_of_integers(whole["k"], 4), rows_of(ctx.rank)
    with sm.Shuffler(4) as shuffler:
        shuffler.insert(table, "k")
        shuffler.finish()
        for partition, found in oracle.drain(shuffler).items():
            assert found.equals(whole.filter(homes == partition))
    return (ctx.stats().received_bytes - before) / sm.Table.from_arrow(table).nbytes


def test_rows_cross_a_host_plain(pair):
    assert all(0.49 < share < 0.51 for share in pair.run(shuffle))


def test_a_far_value_keeps_only_its_own_batch_plain(ctx, monkeypatch):
    monkeypatch.setattr(ChunkCompressor, "_is_under_memory_pressure", lambda self: True)
    compressed = []
    with sm.Shuffler(2) as shuffler:
        for far in (0, 2**60, 0):
            values, before = np.arange(ROWS) % 1000, ctx.stats().compressed_from_bytes
            values[123_457] = far
            shuffler.insert({"k": values}, "k")
            compressed.append(ctx.stats().compressed_from_bytes > before)
        shuffler.finish()
    assert compressed == [True, False, True]


@pytest.mark.slow
def test_rows_go_to_another_host_compressed(device, tmp_path):
    with Hosts(tmp_path, count=2) as two:
        job = engines.srun(two, ["-m", "tests.shuffle.test_compression", device])
        assert set(job.wait()) == {0}, job.output


if __name__ == "__main__":
    with sm.init(device=sys.argv[1], device_memory="1GiB", host_memory="1GiB") as ctx:
        assert 0 < shuffle(ctx) < 0.1
