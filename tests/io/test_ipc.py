import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.io.opening import open_any, open_ipc
from tests import oracle, samples, watch
from tests.io.sources import read_all, read_in_shares, tables_of


def write(path, data, new=pa.ipc.new_file, compression=None, rows=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new(str(path), data.schema, options=options) as writer:
        writer.write_table(data, rows)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_type_is_read_as_pyarrow_does(ctx, tmp_path, new, compression):
    data = samples.table(0, samples.FLAT + samples.NESTED, 40)
    write(tmp_path / "data", data, new, compression, rows=15)
    found = read_in_shares(ctx, open_any(tmp_path / "data"), 2)
    assert found.schema.equals(data.schema, check_metadata=True)
    assert oracle.rows_of(found) == oracle.rows_of(data)


@pytest.mark.parametrize("size", [1, 3, 7])
def test_shares_make_up_the_input_in_order(tight, tmp_path, size):
    parts = [samples.numbers(i, rows) for i, rows in enumerate([200_000, 0, 5000, 3000])]
    write(tmp_path / "0.arrow", parts[0])
    write(tmp_path / "1.arrow", parts[1])
    write(tmp_path / "2.arrow", parts[2], pa.ipc.new_stream)
    write(tmp_path / "10.arrow", parts[3], compression="lz4", rows=7)
    source = open_ipc(tmp_path, ["v2", "k"])
    shares = [read_all(tight, source, rank, size, 256 << 10) for rank in range(size)]
    assert pa.concat_tables(shares).equals(pa.concat_tables(parts).select(["v2", "k"]))
    assert min(map(len, shares)) > 100_000 / size


def test_one_batch_larger_than_the_budget_is_never_resident(tight, tmp_path):
    write(tmp_path / "a.arrow", pa.table({"n": np.arange(12_000_000)}))
    before, highest, rows = watch.resident("RssFile"), 0, 0
    for table in tables_of(tight, open_ipc(tmp_path / "a.arrow")):
        highest, rows = max(highest, watch.resident("RssFile")), rows + len(table)
    assert rows == 12_000_000 and highest - before < 48 << 20


def test_hive_folders_become_columns(ctx, tmp_path):
    (tmp_path / "year=2024").mkdir()
    write(tmp_path / "year=2024" / "a.arrow", pa.table({"v": [1, 2]}))
    assert read_all(ctx, open_ipc(tmp_path, ["year"])).to_pydict() == {"year": [2024, 2024]}


def test_damage_names_the_file(ctx, tmp_path):
    path = tmp_path / "a.arrow"
    write(path, pa.table({"s": ["x" * 77, "y", "z"]}))
    whole, offsets = path.read_bytes(), np.array([0, 77, 78], np.int32)
    wild = whole.replace(offsets.tobytes(), (offsets * [0, 1 << 20, 1]).astype(np.int32).tobytes())
    for spoilt in (whole[:-30], b"", b"k,v\n1,2\n", wild):
        path.write_bytes(spoilt)
        with pytest.raises(sm.DamagedData, match=f"{path} is cut off, damaged or not Arrow IPC"):
            read_all(ctx, open_ipc(path))


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_a_batch_beyond_the_budget_is_counted_unless_it_is_mapped(
    tight, tmp_path, monkeypatch, compression
):
    data = pa.table({"text": [f"{i:05}" * 6000 for i in range(1000)]})
    write(tmp_path / "a.arrow", data, compression=compression)
    copies, concat = [], pa.concat_batches
    monkeypatch.setattr(pa, "concat_batches", lambda a: copies.append(len(a[0])) or concat(a))
    assert read_all(tight, open_ipc(tmp_path / "a.arrow")).equals(data)
    assert max(copies) * 30_000 < 1 << 20
    assert (tight.stats().peak_host_bytes > 30e6) == (compression == "lz4")
