"""The options of pyarrow's writer that fix the schema of every file, whoever writes its pages."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

WRITER_OPTIONS = {"write_page_checksum": True, "store_decimal_as_integer": True}


def empty_file(schema: pa.Schema, metadata: Mapping[Any, Any]) -> bytes:
    """Return a Parquet file with no rows, and with key-value ``metadata`` in its footer."""
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, **WRITER_OPTIONS) as writer:
        writer.add_key_value_metadata(metadata)
    return bytes(sink.getvalue())
