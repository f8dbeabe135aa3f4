"""Reading Parquet through our own kernels in tests, however small the file."""

from contextlib import contextmanager
from unittest.mock import patch

import pyarrow.parquet as pq

from spanmem.io.opening import open_parquet
from spanmem.io.parquet.decoder import dictionaries
from spanmem.io.parquet.reader import budget
from spanmem.io.scan import reading
from tests import oracle
from tests.io.sources import read_all


def kernels_from(nbytes):
    """Have the kernels decode reads of at least this size, on both devices."""
    return patch.dict(budget.KERNELS_FROM_BYTES, cpu=nbytes, cuda=nbytes)


@contextmanager
def host_decoding(ctx):
    """Yield a set that receives what a profile would say that pyarrow has decoded."""
    details = set()

    def watcher(name, detail):
        if name == "read" and detail:
            details.add(detail.removeprefix("pyarrow decodes "))
        return lambda: None

    ctx.runtime.recorder.watch(watcher)
    try:
        yield details
    finally:
        ctx.runtime.recorder.unwatch(watcher)


@contextmanager
def batches_of(ctx, nbytes):
    """Make batches small, so that small files are decoded a range of rows at a time."""
    with (
        patch.object(budget, "_MIN_GPU_BATCH_BYTES", nbytes),
        patch.object(reading, "_MIN_BATCH_BYTES", 1),
        patch.object(ctx.runtime, "batch_bytes", 2 * nbytes),
        patch.object(ctx.runtime, "operator_budget", 2 * nbytes),
    ):
        yield


def decoded(ctx, path, left=(), **options):
    """Read a file with the kernels, which must leave just these things to pyarrow."""
    with (
        kernels_from(0),
        patch.object(dictionaries, "MIN_CODED_ROWS", 100),
        host_decoding(ctx) as details,
    ):
        found = read_all(ctx, open_parquet(path, **options))
    assert left is None or details == set(left)
    return found


def assert_as_pyarrow(found, path):
    wanted = pq.read_table(path)
    found.validate(full=True)
    assert found.schema == wanted.schema
    assert found.equals(wanted) or oracle.rows_of(found) == oracle.rows_of(wanted)


ENCODINGS = {
    "deltas": {"INT32": "DELTA_BINARY_PACKED", "INT64": "DELTA_BINARY_PACKED", "BOOLEAN": "RLE"}
    | {"BYTE_ARRAY": "DELTA_LENGTH_BYTE_ARRAY"},
    "prefixes": dict.fromkeys(["BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"], "DELTA_BYTE_ARRAY"),
    "streams": dict.fromkeys(
        ["INT32", "INT64", "FLOAT", "DOUBLE", "FIXED_LEN_BYTE_ARRAY"], "BYTE_STREAM_SPLIT"
    ),
    "plain": {},
}


def write(table, path, encoding, **options):
    """Write with one of `ENCODINGS` wherever it suits a leaf, or with dictionaries."""
    if encoding == "overflowing codes":
        options |= {"dictionary_pagesize_limit": 64, "write_batch_size": 16}
    elif encoding != "codes":
        pq.write_table(table[:0], path, **options)
        by_type = ENCODINGS[encoding]
        leaves = [leaf for leaf in pq.read_metadata(path).schema if leaf.physical_type in by_type]
        chosen = {leaf.path: by_type[leaf.physical_type] for leaf in leaves}
        options |= {"use_dictionary": False, "column_encoding": chosen}
    pq.write_table(table, path, **options)
