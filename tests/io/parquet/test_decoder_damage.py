"""A damaged page is `DamagedData` that names its file and column, and spoils nothing else."""

from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.parquet.metadata.page_headers import walk_pages
from spanmem.io.parquet.thrift.writer import varint
from spanmem.io.parquet.writer.columns import READS_NULL_FIXED_LISTS
from tests import oracle, samples
from tests.io.parquet.kernels import batches_of, decoded, write

pytestmark = pytest.mark.kernels

TYPES = [pa.int64(), pa.float32(), pa.binary(), pa.bool_(), pa.decimal128(30, 1), pa.binary(3)]
TYPES += [pa.list_(pa.binary()), pa.map_(pa.int32(), pa.int8())]
TYPES += [pa.list_(pa.int16(), 2)] * READS_NULL_FIXED_LISTS
TABLE = samples.table(0, TYPES, 60)


def pages_of(path):
    """Return the headers of the pages of a file's first column."""
    with pa.OSFile(str(path)) as source:
        return list(walk_pages(source, pq.read_metadata(source).row_group(0).column(0)))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["codes", "plain", "deltas", "prefixes", "streams"])
@pytest.mark.parametrize(
    ("compression", "version", "batch_bytes"),
    [("none", "1.0", None), ("snappy", "2.0", None), ("none", "2.0", 2500)],
)
def test_a_flipped_bit_is_refused_or_read_as_pyarrow_reads_it(
    ctx, tmp_path, encoding, compression, version, batch_bytes
):
    path = tmp_path / "a.parquet"
    options = {"compression": compression, "data_page_version": version, "max_rows_per_page": 40}
    write(TABLE, path, encoding, write_statistics=False, **options)
    whole = path.read_bytes()
    data_end = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    refused = 0
    for bit in np.random.default_rng(0).integers(32, 8 * data_end, 200).tolist():
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            with batches_of(ctx, batch_bytes) if batch_bytes else nullcontext():
                found = decoded(ctx, path, left=None)
        except sm.DamagedData as error:
            assert "a.parquet" in str(error) and "column 'c" in str(error), bit
            refused += 1
            continue
        assert len(found) == len(TABLE)
        found.drop_columns("c4").validate(full=True)  # A decimal may now have too many digits.
        try:
            wanted = pq.read_table(path)
        except (OSError, pa.ArrowException):
            continue  # pyarrow checks some fields that change no value.
        assert found.equals(wanted) or oracle.rows_of(found) == oracle.rows_of(wanted), bit
    assert refused > 20
    path.write_bytes(whole)
    assert oracle.rows_of(decoded(ctx, path)) == oracle.rows_of(TABLE)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
def test_a_wrong_checksum(ctx, tmp_path, compression):
    path = tmp_path / "a.parquet"
    options = {"compression": compression, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"n": range(1000)}), path, **options)
    data = bytearray(path.read_bytes())
    data[pages_of(path)[0].start + 500] ^= 1
    path.write_bytes(data)
    with pytest.raises(sm.DamagedData, match=r"a\.parquet.*column 'n'.*checksum is wrong"):
        decoded(ctx, path)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
def test_an_absurd_size_is_refused_before_it_is_allocated(ctx, tmp_path, compression):
    path, noise = tmp_path / "a.parquet", np.random.default_rng(0).random(200_000)
    options = {"use_dictionary": False, "max_rows_per_page": 1 << 20, "data_page_size": 1 << 30}
    pq.write_table(pa.table({"n": noise}), path, compression=compression, **options)
    stated, absurd = varint(2 * pages_of(path)[0].plain_bytes), varint(2 * 130_000_000)
    assert len(stated) == len(absurd)
    path.write_bytes(path.read_bytes().replace(stated, absurd, 1))
    with pytest.raises(sm.DamagedData, match=r"column 'n'.*impossible size"):
        decoded(ctx, path)
    assert max(ctx.stats().peak_host_bytes, ctx.stats().peak_device_bytes) < 100_000_000


@pytest.mark.parametrize("as_integer", [False, True])
@pytest.mark.parametrize("number", [100_000, -100_000])
def test_a_decimal_beyond_its_precision(ctx, tmp_path, as_integer, number):
    """Arithmetic relies on the precision to choose a width in which nothing overflows."""
    for name, value in (("fits", number - np.sign(number)), ("wide", number)):
        column = pa.array([1, None, value]).cast(pa.decimal128(20, 0)).view(pa.decimal128(5, 2))
        pq.write_table(
            pa.table({"d": column}), tmp_path / name, store_decimal_as_integer=as_integer
        )
    assert decoded(ctx, tmp_path / "fits").equals(pq.read_table(tmp_path / "fits"))
    with pytest.raises(sm.DamagedData, match=r"column 'd'.*more digits"):
        decoded(ctx, tmp_path / "wide")


@pytest.mark.parametrize("batch_bytes", [50, 1 << 20])
@pytest.mark.parametrize(
    ("flipped_level", "fault"), [(0, "begins within a list"), (1, "does not have the rows")]
)
def test_wrong_repetition_levels(ctx, tmp_path, batch_bytes, flipped_level, fault):
    path, options = tmp_path / "a.parquet", {"compression": "none", "use_dictionary": False}
    table = pa.table({"v": [[1, 2]] * 12})
    pq.write_table(table, path, row_group_size=4, data_page_version="2.0", **options)
    data = bytearray(path.read_bytes())
    packed_levels = pages_of(path)[0].start + 1
    assert data[packed_levels] == 0b1010_1010
    data[packed_levels] ^= 1 << flipped_level
    path.write_bytes(data)
    wanted = f"column 'v' in row group 0 {fault}"
    with batches_of(ctx, batch_bytes), pytest.raises(sm.DamagedData, match=wanted):
        decoded(ctx, path)


def test_a_file_that_is_cut_off_after_it_was_opened(ctx, tmp_path):
    pq.write_table(samples.numbers(0, 100_000), path := tmp_path / "a.parquet")
    dataset = sm.read_parquet(path)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(sm.DamagedData, match=r"a\.parquet"):
        dataset.collect()
