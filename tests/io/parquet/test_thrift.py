"""Picking fields out of Thrift messages, and the page headers that are read that way."""

import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanmem.io.parquet.metadata.page_headers import walk_pages
from spanmem.io.parquet.thrift.reader import I32, I64, STRUCT, StructReader
from spanmem.io.parquet.thrift.writer import ThriftI64, struct

READER = StructReader({"a": [(1, I32)], "inner": [(4, STRUCT), (2, I64)], "absent": [(5, I32)]})
MESSAGE = struct({1: -1, 2: b"skipped", 3: [struct({1: 7})], 4: struct({2: ThriftI64(1 << 40)})})


def test_a_struct_gives_its_fields_and_its_length():
    assert READER.read(MESSAGE + b"what follows") == ({"a": -1, "inner": 1 << 40}, len(MESSAGE))


def test_a_struct_that_is_cut_off_gives_nothing():
    assert [READER.read(MESSAGE[:end]) for end in range(len(MESSAGE))] == [None] * len(MESSAGE)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_page_headers_longer_than_the_first_read(version, compression):
    values = pa.array([None if row % 7 == 0 else f"{row % 50:2000}" for row in range(3000)])
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table({"text": values}),
        sink,
        data_page_version=version,
        data_page_size=100,
        compression=compression,
        write_page_checksum=True,
    )
    source = pa.BufferReader(sink.getvalue())
    dictionary, *pages = walk_pages(source, pq.read_metadata(source).row_group(0).column(0))
    assert dictionary.is_dictionary and dictionary.values == 50
    assert len(pages) > 1 and sum(page.values for page in pages) == 3000
    for page in pages:
        assert page.holds_codes and (page.level_bytes > 0) == (version == "2.0")
        assert page.checksum == zlib.crc32(source.read_at(page.stored_bytes, page.start))
        if version == "2.0" and compression == "none":
            assert not page.compressed
