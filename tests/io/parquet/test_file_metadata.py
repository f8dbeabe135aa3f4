"""Footers are parsed in bulk as they would be in order, and are parsed once."""

import io

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.io.listing.file_listing import find_files
from spanmem.io.parquet.metadata import file_metadata, footer
from spanmem.io.parquet.metadata.file_metadata import parse_file_metadata
from spanmem.io.parquet.metadata.footer_bytes import read_footer_bytes
from spanmem.io.parquet.metadata.footer_cache import FooterCache
from spanmem.io.parquet.thrift.reader import ABSENT, MalformedThrift, bytes_of

CHUNK_START = b"\x26\x00\x1c\x15\x02\x19"


def table_of(rows):
    return pa.table(
        {
            "n": np.arange(rows) << 30,
            "word": [None if row % 3 else f"word {row % 5}" for row in range(rows)],
            "nulls": pa.nulls(rows, pa.float32()),
            "lists": [[{"a": row}] * (row % 3) for row in range(rows)],
        }
    )


def footer_of(table, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, store_schema=False, **options)
    return read_footer_bytes(pa.BufferReader(sink.getvalue()))


def parsed(monkeypatch, message, in_bulk):
    """Return all that a footer states as plain values, or None if it is refused."""
    monkeypatch.setattr(file_metadata, "BULK_FROM_BYTES", 0 if in_bulk else 1 << 40)
    try:
        found = parse_file_metadata(message)
    except (MalformedThrift, pa.ArrowInvalid):
        return None
    return vars(found) | {"chunks": {name: m.tolist() for name, m in found.chunks.items()}}


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(1) or function(*given))
    return calls


def footer_at(path):
    return footer.read_footer(find_files(path).files[0])


@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb"])
def test_common_writers_are_read_in_bulk_as_pyarrow_reads_them(monkeypatch, tmp_path, writer):
    table, path = table_of(10_000), tmp_path / "a.parquet"
    if writer == "pyarrow":
        pq.write_table(table, path, row_group_size=2048, write_page_index=True)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path, row_group_size=2048)
    else:
        duckdb.from_arrow(table).write_parquet(str(path), row_group_size=2048)
    monkeypatch.setattr(file_metadata, "BULK_FROM_BYTES", 0)
    monkeypatch.setattr(footer, "_CHECKED_FOOTERS", FooterCache(0))
    read_in_order = count_calls(monkeypatch, file_metadata, "_read_chunk")
    found, expected = footer_at(path), pq.read_metadata(path)
    assert not read_in_order
    assert found.created_by == expected.created_by
    assert found.rows == [expected.row_group(i).num_rows for i in range(expected.num_row_groups)]
    assert (found.chunks["file_path"] == ABSENT).all()
    for group, leaf in np.ndindex(expected.num_row_groups, expected.num_columns):
        chunk = expected.row_group(group).column(leaf)
        for name in ("num_values", "total_compressed_size", "total_uncompressed_size"):
            assert found.chunks[name][group, leaf] == getattr(chunk, name)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        assert found.chunks["start"][group, leaf] == start


def test_statistics_that_look_like_a_column_chunk(monkeypatch):
    values = [b"plain", CHUNK_START + b"\x05\0\0", b"plain", CHUNK_START * 30]
    message = footer_of(pa.table({"a": values, "b": range(4)}), row_group_size=1)
    read_in_order = count_calls(monkeypatch, file_metadata, "_read_chunk")
    found = parsed(monkeypatch, message, in_bulk=True)
    assert len(read_in_order) == 4
    assert [bytes_of(message, group[0]) for group in found["chunks"]["max_value"]] == values
    assert found == parsed(monkeypatch, message, in_bulk=False)


def test_the_two_readers_agree_on_flipped_bits(monkeypatch):
    message, rng = footer_of(table_of(30), row_group_size=10), np.random.default_rng(0)
    outcomes = []
    for flips in [0] + [1] * 300 + [3] * 100:
        damaged = bytearray(message)
        for bit in rng.integers(8 * len(message), size=flips):
            damaged[bit // 8] ^= 1 << bit % 8
        outcomes.append(parsed(monkeypatch, bytes(damaged), in_bulk=False))
        assert parsed(monkeypatch, bytes(damaged), in_bulk=True) == outcomes[-1]
    assert 50 < outcomes.count(None) < 350


@pytest.mark.parametrize("file_path", ["", "other.parquet"])
def test_the_path_of_a_chunk_in_another_file(file_path):
    sink = io.BytesIO()
    metadata = pq.read_metadata(pa.BufferReader(footer_of(table_of(3))))
    metadata.set_file_path(file_path)
    metadata.write_metadata_file(sink)
    message = read_footer_bytes(pa.BufferReader(sink.getvalue()))
    paths = parse_file_metadata(message).chunks["file_path"][0].tolist()
    assert {bytes_of(message, path) for path in paths} == {file_path.encode() or None}


def test_a_footer_is_parsed_once_and_a_changed_one_again(monkeypatch, tmp_path):
    monkeypatch.setattr(footer, "_CHECKED_FOOTERS", FooterCache(1 << 20))
    parses, path = count_calls(monkeypatch, footer, "parse_file_metadata"), tmp_path / "a.parquet"
    for rows, expected_parses in ((5, 1), (5, 1), (6, 2)):
        pq.write_table(table_of(rows), path)
        assert footer_at(path).rows == [rows]
        assert len(parses) == expected_parses

    # The same footer, after too little data.
    path.write_bytes(b"PAR1" + footer_at(path).message)
    with pytest.raises(sm.DamagedData, match="outside the file's data"):
        footer_at(path)


class Metres(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "tests.metres")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_a_cached_footer_takes_an_extension_type_that_was_registered_since(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"m": Metres().wrap_array(pa.array([1]))}), path)
    assert footer_at(path).schema.types == [pa.int64()]
    pa.register_extension_type(Metres())
    try:
        assert footer_at(path).schema.types == [Metres()]
    finally:
        pa.unregister_extension_type("tests.metres")


def test_the_cache_drops_the_least_recently_used():
    small = parse_file_metadata(footer_of(table_of(3)))
    large = parse_file_metadata(footer_of(table_of(100), row_group_size=1))
    cache = FooterCache(2 * small.nbytes)
    cache.add("a", small)
    cache.add("b", small)
    cache.get("a")
    cache.add("c", small)
    cache.add("too large", large)
    assert [key for key in ("a", "b", "c", "too large") if cache.get(key)] == ["a", "c"]
