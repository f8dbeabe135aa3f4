"""Lists whose rows go on from one V1 page into the next, as older writers cut them."""

from contextlib import nullcontext

import numpy as np
import pytest

from spanmem.io.parquet import enums
from spanmem.io.parquet.thrift.writer import ThriftI64, struct
from tests.io.parquet.kernels import batches_of, decoded

pytestmark = pytest.mark.kernels

NULL_LIST, EMPTY_LIST, NULL_ELEMENT, PRESENT = range(4)
OPTIONAL, REPEATED, LIST = 1, 2, 3


def items_of(row):
    """Return the repetition level, the definition level and the text of each value of a row."""
    if not row:
        return [(0, NULL_LIST if row is None else EMPTY_LIST, None)]
    return [
        (min(i, 1), NULL_ELEMENT if text is None else PRESENT, text) for i, text in enumerate(row)
    ]


def with_length(data):
    return len(data).to_bytes(4, "little") + data


def page_of(items):
    """Return a plain V1 page, in which each level is a run of its own."""
    streams = [b"".join(bytes([2, item[field]]) for item in items) for field in (0, 1)]
    texts = [text for _, _, text in items if text is not None]
    body = b"".join(map(with_length, streams + texts))
    header = struct({1: len(items), 2: enums.PLAIN, 3: enums.RLE, 4: enums.RLE})
    return struct({1: enums.DATA_PAGE, 2: len(body), 3: len(body), 5: header}) + body


def file_of(rows, rng):
    """Return a file of one column of lists, whose pages end anywhere. Some pages are empty."""
    items = [item for row in rows for item in items_of(row)]
    cuts = np.sort(rng.integers(0, len(items), len(items) // 5)).tolist()
    bounds = zip([0, *cuts], [*cuts, len(items)], strict=True)
    pages = b"".join(page_of(items[start:end]) for start, end in bounds)
    start, size, row_count = ThriftI64(4), ThriftI64(len(pages)), ThriftI64(len(rows))
    metadata = {1: enums.BYTE_ARRAY, 2: [enums.PLAIN], 3: [b"c", b"list", b"element"]}
    metadata |= {4: enums.UNCOMPRESSED, 5: ThriftI64(len(items)), 6: size, 7: size, 9: start}
    group = struct({1: [struct({2: start, 3: struct(metadata)})], 2: size, 3: row_count})
    schema = [
        struct({4: b"schema", 5: 1}),
        struct({3: OPTIONAL, 4: b"c", 5: 1, 6: LIST}),
        struct({3: REPEATED, 4: b"list", 5: 1}),
        struct({1: enums.BYTE_ARRAY, 3: OPTIONAL, 4: b"element"}),
    ]
    footer = struct({1: 1, 2: schema, 3: row_count, 4: [group]})
    return b"PAR1" + pages + footer + len(footer).to_bytes(4, "little") + b"PAR1"


@pytest.mark.parametrize("nulls", [0, 0.3])
@pytest.mark.parametrize("batch_bytes", [None, 100, 700])
def test_rows_that_span_pages(ctx, tmp_path, nulls, batch_bytes):
    rng = np.random.default_rng(0)

    def or_null(value):
        return None if rng.random() < nulls else value

    lengths = rng.choice([0, 1, 3, 40], 40)
    rows = [or_null([or_null(rng.bytes(i % 9)) for i in range(length)]) for length in lengths]
    (tmp_path / "a.parquet").write_bytes(file_of(rows, rng))
    with batches_of(ctx, batch_bytes) if batch_bytes else nullcontext():
        assert decoded(ctx, tmp_path)["c"].to_pylist() == rows
