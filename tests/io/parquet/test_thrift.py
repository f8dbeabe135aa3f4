"""Picking fields out of Thrift messages, and the page headers that are read that way."""

import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanmem.io.parquet.metadata.page_headers import walk_pages
from spanmem.io.parquet.thrift.reader import (
    I32,
    I64,
    STRUCT,
    MalformedThrift,
    Selection,
    ThriftReader,
)
from spanmem.io.parquet.thrift.writer import ThriftI64, struct

FIELDS = Selection.of({"a": [(1, I32)], "inner": [(4, STRUCT), (2, I64)], "absent": [(5, I32)]})
MESSAGE = struct({1: -1, 2: b"skipped", 3: [struct({1: 7})], 4: struct({2: ThriftI64(1 << 40)})})


def test_a_struct_gives_its_fields_and_its_length():
    reader = ThriftReader(MESSAGE + b"what follows")
    assert reader.struct(FIELDS) == {"a": -1, "inner": 1 << 40}
    assert reader.position == len(MESSAGE)


def test_a_struct_that_is_cut_off_is_refused():
    for end in range(len(MESSAGE)):
        with pytest.raises(MalformedThrift):
            ThriftReader(MESSAGE[:end]).struct(FIELDS)


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(b"\x1c" * 5000 + b"\0" * 5001, id="deeply nested structs"),
        pytest.param(b"\x19" * 5000 + b"\0" * 2, id="deeply nested lists"),
        pytest.param(b"\x19\xf1" + b"\xff" * 8 + b"\x7f\0", id="an endless list"),
        pytest.param(b"\x15" + b"\xff" * 20 + b"\0\0", id="an endless integer"),
        pytest.param(b"\x15\x02\x05\x02\x04\0", id="a field twice"),
    ],
)
def test_an_absurd_struct_is_refused(message):
    with pytest.raises(MalformedThrift):
        ThriftReader(message).struct(FIELDS)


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
