"""Damage in a page or a footer is `DamagedData`. It never loses rows, or ends the process."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.metadata.page_headers import walk_pages
from spanmem.io.parquet.reader import arrow_decoder, large_pages
from spanmem.io.parquet.reader.budget import KERNELS_FROM_BYTES
from tests.io.sources import read_all

ROWS = 300
NUMBERS = pa.array(np.arange(ROWS) % 7)
WORDS = pa.array([f"word {i % 5}" if i % 9 else None for i in range(ROWS)])
LISTS = pa.array([[{"a": i % 3, "b": "x"}] * (i % 3) for i in range(ROWS)])


def encoded(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="none", store_schema=False, **options)
    return sink.getvalue().to_pybytes()


def header_bytes(data):
    """Return the positions of the page headers, and of the first bytes after each."""
    source, positions = pa.BufferReader(data), set()
    metadata = pq.read_metadata(source)
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            for page in walk_pages(source, chunk):
                positions.update(range(max(page.start - 20, 4), page.start + 8))
    return sorted(positions)


def refusals(ctx, path, data, positions):
    """Flip a bit at each position, and count the refusals. Any other read has every row."""
    rng, refused = np.random.default_rng(0), 0
    for position in positions:
        damaged = bytearray(data)
        damaged[position] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert len(read_all(ctx, open_parquet(path))) == ROWS, position
        except sm.DamagedData as error:
            assert path.name in str(error)
            refused += 1
    return refused


@pytest.mark.slow
@pytest.mark.parametrize("own_kernels", [False, True])
def test_a_flipped_bit_in_a_page_header(ctx, tmp_path, monkeypatch, own_kernels):
    monkeypatch.setitem(KERNELS_FROM_BYTES, ctx.device, 0 if own_kernels else 1 << 40)
    columns = {"n": NUMBERS, "w": WORDS, "l": LISTS}
    data = encoded(pa.table(columns), max_rows_per_page=200, write_statistics=False)
    assert refusals(ctx, tmp_path / "a.parquet", data, header_bytes(data)) > 50


@pytest.mark.slow
def test_a_flipped_bit_in_a_large_page(tight, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_decoder, "_USUAL_PAGE_BYTES", 0)
    monkeypatch.setattr(arrow_decoder, "_LEAF_READER_BYTES", 1 << 30)
    monkeypatch.setattr(large_pages, "_MIN_VALUE_BYTES", 0)
    options = {"dictionary_pagesize_limit": 16, "write_batch_size": 100, "write_statistics": False}
    data = encoded(pa.table({"w": WORDS}), **options)
    assert refusals(tight, tmp_path / "a.parquet", data, range(4, 250)) > 50


@pytest.mark.slow
def test_a_flipped_bit_in_a_footer(ctx, tmp_path):
    data = encoded(pa.table({"n": NUMBERS, "w": WORDS}), row_group_size=200)
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert refusals(ctx, tmp_path / "a.parquet", data, range(start, len(data))) > 100


@pytest.mark.parametrize("stated", [ROWS - 4, ROWS + 4])
@pytest.mark.parametrize("column", [NUMBERS, WORDS], ids=["numbers", "words"])
@pytest.mark.parametrize("kernels_from", [0, 1 << 40], ids=["kernels", "pyarrow"])
def test_a_footer_that_agrees_with_itself_but_not_with_the_pages(
    ctx, tmp_path, monkeypatch, column, stated, kernels_from
):
    monkeypatch.setitem(KERNELS_FROM_BYTES, ctx.device, kernels_from)

    def varint(rows):
        return bytes([0x16, 2 * rows & 127 | 128, 2 * rows >> 7])

    data = encoded(pa.table({"c": column}), write_statistics=False)
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    path = tmp_path / "a.parquet"
    path.write_bytes(data[:start] + data[start:].replace(varint(ROWS), varint(stated)))
    assert pq.read_metadata(path).num_rows == stated
    with pytest.raises(sm.DamagedData, match=r"a\.parquet"):
        read_all(ctx, open_parquet(path))
