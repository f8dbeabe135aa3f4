"""Makes the footer of a file whose pages the kernels wrote.

It is the footer that pyarrow writes for an empty file, with our row groups put in. The numbers in
the dicts are the field ids of parquet.thrift.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem import __version__
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet import enums
from spanmem.io.parquet.metadata.footer_bytes import new_file_id
from spanmem.io.parquet.scratch import starts_of
from spanmem.io.parquet.thrift.writer import EncodedStruct, ThriftI64, fields, struct
from spanmem.io.parquet.writer.compression import StoredPages
from spanmem.io.parquet.writer.encoding import Extremes, structs
from spanmem.io.parquet.writer.encoding.leaves import LeafColumn, NeedsPyarrow, leaf_columns
from spanmem.io.parquet.writer.options import empty_file
from spanmem.table.layout import Ints

MAGIC = b"PAR1"
_NO_ROWS = fields({3: ThriftI64(0), 4: []}, after=2)  # num_rows and row_groups
_TRAILER_BYTES = 8


class FileTemplate:
    """A FileTemplate has what all files of one schema share: their leaves, and most of a footer.

    Making one raises `NeedsPyarrow` unless the kernels can write the schema.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        file_id = new_file_id()
        empty = empty_file(schema, file_id)
        metadata = pq.read_metadata(pa.BufferReader(empty))
        self.leaves = leaf_columns(schema, metadata.schema)

        footer = empty[-_TRAILER_BYTES - metadata.serialized_size : -_TRAILER_BYTES]
        their_name = fields({6: metadata.created_by.encode()}, after=5)
        our_name = fields({6: f"spanmem version {__version__}".encode()}, after=5)
        before_name, found, after_name = footer.rpartition(their_name)
        if not found or before_name.count(_NO_ROWS) != 1:
            raise NeedsPyarrow(f"pyarrow {pa.__version__} lays its footers out in an unknown way")
        self._before_rows, key_values = before_name.split(_NO_ROWS)
        self._after_rows = key_values + our_name + after_name
        (self._file_id,) = file_id.values()

    def footer(self, rows: int, row_groups: list[EncodedStruct]) -> bytes:
        """Return the end of a file, from the start of its footer. It has a new file id."""
        (file_id,) = new_file_id().values()
        footer = (
            self._before_rows
            + fields({3: ThriftI64(rows), 4: row_groups}, after=2)
            + self._after_rows.replace(self._file_id.encode(), file_id.encode())
        )
        return footer + len(footer).to_bytes(4, "little") + MAGIC


def describe_row_group(
    leaves: list[LeafColumn],
    pages: Records,
    extremes: list[Extremes | None],
    stored: StoredPages,
    *,
    codec: int,
    rows: int,
    position: int,
) -> EncodedStruct:
    """Return the ``RowGroup`` struct of some `OutputPage`s that lie at ``position`` in the file."""
    first_pages = np.searchsorted(pages["chunk"], np.arange(len(leaves)))
    is_data = pages["number"] != structs.NONE
    first_data_pages = first_pages + ~is_data[first_pages]

    def totals(of_pages: Ints) -> list[int]:
        sums: list[int] = np.add.reduceat(of_pages, first_pages).tolist()
        return sums

    stored_sizes = stored.header_sizes + stored.body_sizes
    page_starts = position + starts_of(stored_sizes)
    chunk_starts = page_starts[first_pages].tolist()
    data_starts = page_starts[first_data_pages].tolist()
    encodings = pages["encoding"][first_data_pages].tolist()
    level_counts = totals(pages["level_count"])
    value_counts = totals(pages["value_count"] * is_data)
    uncompressed_sizes = totals(stored.header_sizes + pages["nbytes"])
    compressed_sizes = totals(stored_sizes)

    chunks = []
    for i, leaf in enumerate(leaves):
        is_coded = encodings[i] == enums.RLE_DICTIONARY
        metadata = {
            1: leaf.physical_type,  # type
            2: [*[enums.PLAIN] * is_coded, enums.RLE, encodings[i]],  # encodings
            3: [name.encode() for name in leaf.path],  # path_in_schema
            4: codec,
            5: ThriftI64(level_counts[i]),  # num_values
            6: ThriftI64(uncompressed_sizes[i]),  # total_uncompressed_size
            7: ThriftI64(compressed_sizes[i]),  # total_compressed_size
            9: ThriftI64(data_starts[i]),  # data_page_offset
            11: ThriftI64(chunk_starts[i]) if is_coded else None,  # dictionary_page_offset
            12: _statistics(leaf, level_counts[i] - value_counts[i], extremes[i]),
        }
        chunks.append(struct({2: ThriftI64(0), 3: struct(metadata)}))  # file_offset and meta_data
    row_group = {
        1: chunks,  # columns
        2: ThriftI64(sum(uncompressed_sizes)),  # total_byte_size
        3: ThriftI64(rows),  # num_rows
        5: ThriftI64(position),  # file_offset
        6: ThriftI64(sum(compressed_sizes)),  # total_compressed_size
    }
    return struct(row_group)


def _statistics(leaf: LeafColumn, null_count: int, extremes: Extremes | None) -> EncodedStruct:
    if extremes is None:
        return struct({3: ThriftI64(null_count)})
    least, greatest = extremes.least, extremes.greatest
    if leaf.kind == structs.FLOATING:
        # Parquet wants a least zero to be negative, and a greatest one to be positive.
        zero = bytes(leaf.size)
        negative_zero = zero[1:] + b"\x80"
        least = negative_zero if least == zero else least
        greatest = zero if greatest == negative_zero else greatest
    return struct({3: ThriftI64(null_count), 5: greatest, 6: least})
