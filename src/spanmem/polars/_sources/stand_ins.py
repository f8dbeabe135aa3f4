"""Parquet files of nothing but a footer, which stand for our rows while Polars plans a query.

Polars orders joins only over scans whose footers it can read, so a stand-in has the row count and
the statistics that it goes by. Polars is shown one only while we translate, and so never reads it.
"""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.io.parquet.enums import PHYSICAL_TYPE_NAMES
from spanmem.io.parquet.thrift.writer import EncodedStruct, ThriftI64, fields, struct
from spanmem.query.logical.plan import LogicalPlan

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
_VALUE_BYTES = 8
_by_path: "weakref.WeakValueDictionary[str, StandIn]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class IntegerStatistics:
    """True bounds of a column that Parquet stores as integers, and its nulls if they are known."""

    nulls: int | None
    least: int
    greatest: int


class StandIn:
    """Stands for the rows of ``plan``, for as long as it lives. ``scan`` is its lazy frame."""

    def __init__(
        self,
        plan: LogicalPlan,
        schema: pl.Schema,
        rows: int,
        statistics: Mapping[str, IntegerStatistics],
    ) -> None:
        self.plan = plan
        # A file in memory leaves nothing behind, however the process ends.
        descriptor = os.memfd_create("spanmem-stand-in")
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(_footer_file(schema, rows, statistics))
        path = f"/proc/self/fd/{descriptor}"
        _by_path[path] = self
        self.scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)


def plan_of(paths: Sequence[str]) -> LogicalPlan | None:
    """Return the plan that a scan's files stand for, or None if they are real."""
    found = _by_path.get(paths[0]) if len(paths) == 1 else None
    return found.plan if found else None


def _footer_file(
    schema: pl.Schema, rows: int, statistics: Mapping[str, IntegerStatistics]
) -> bytes:
    """Put one row group into the footer that Polars writes for no rows.

    The numbers in the dicts here are the field ids of parquet.thrift.
    """
    written = pa.BufferOutputStream()
    pl.DataFrame(schema=schema).write_parquet(written)
    empty = bytes(written.getvalue())
    metadata = pq.read_metadata(pa.BufferReader(empty))
    footer = empty[-_TRAILER_BYTES - metadata.serialized_size : -_TRAILER_BYTES]
    if rows:
        chunks = [_column_chunk(leaf, rows, statistics.get(leaf.path)) for leaf in metadata.schema]
        nbytes = rows * _VALUE_BYTES * len(chunks)
        row_group = struct({1: chunks, 2: ThriftI64(nbytes), 3: ThriftI64(rows)})
        no_rows = fields({3: ThriftI64(0), 4: []}, after=2)
        before, _, after = footer.partition(no_rows)
        footer = before + fields({3: ThriftI64(rows), 4: [row_group]}, after=2) + after
    return _MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC


def _column_chunk(leaf: Any, rows: int, statistics: IntegerStatistics | None) -> EncodedStruct:
    nbytes = ThriftI64(rows * _VALUE_BYTES)
    metadata = {
        1: PHYSICAL_TYPE_NAMES.index(leaf.physical_type),
        2: [0],  # encodings
        3: [leaf.path.encode()],
        4: 0,  # codec
        5: ThriftI64(rows),  # num_values
        6: nbytes,  # total_uncompressed_size
        7: nbytes,  # total_compressed_size
        9: ThriftI64(len(_MAGIC)),  # data_page_offset
        12: statistics and _statistics(leaf, statistics),
    }
    return struct({2: ThriftI64(0), 3: struct(metadata)})  # file_offset and meta_data


def _statistics(leaf: Any, statistics: IntegerStatistics) -> EncodedStruct | None:
    width = {"INT32": 4, "INT64": 8}.get(leaf.physical_type)
    if width is None:
        return None

    def stored(value: int) -> bytes:
        return value.to_bytes(width, "little", signed=value < 0)

    nulls = None if statistics.nulls is None else ThriftI64(statistics.nulls)
    return struct({3: nulls, 5: stored(statistics.greatest), 6: stored(statistics.least)})
