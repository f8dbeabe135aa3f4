"""The column chunks that a decoder reads, as arrays, and the error for one that is damaged."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.io.parquet.decoder.leaves import LeafTable
from spanmem.io.parquet.metadata.footer import ParquetFooter
from spanmem.io.parquet.metadata.page_headers import PADDING_BYTES
from spanmem.table.layout import Ints

Flags = NDArray[np.bool_]


class ColumnChunks:
    """The chunks of some leaves in row groups that follow each other, leaf by leaf.

    Each array has an entry a chunk. ``file_ends`` is where the file ends, or each row group's.
    """

    def __init__(
        self, footer: ParquetFooter, file_ends: int | Ints, leaves: LeafTable, groups: Sequence[int]
    ) -> None:
        def field(name: str) -> Ints:
            return footer.chunks[name][groups[0] : groups[-1] + 1, leaves.file_leaves].T.ravel()

        self.leaves = leaves
        self.groups = groups
        self.leaf_of = np.arange(len(leaves)).repeat(len(groups))
        self.starts = field("start")
        ends = self.starts + field("total_compressed_size") + PADDING_BYTES
        self.ends = np.minimum(ends.reshape(len(leaves), -1), file_ends).ravel()
        self.plain_bytes = field("total_uncompressed_size")
        self.codecs = field("codec")
        self.values = field("num_values")
        group_rows = np.array(footer.rows[groups[0] : groups[-1] + 1])
        self.rows = np.tile(group_rows, len(leaves))
        self.end_rows = np.tile(group_rows.cumsum(), len(leaves))
        self.total_rows = int(group_rows.sum())

    def __len__(self) -> int:
        return len(self.starts)

    def decoded_bytes(self) -> float:
        """Estimate the size of all the rows, from the footer."""
        sizes = self.leaves.decoded_bytes(self.leaf_of, self.values, self.plain_bytes)
        return float(sizes.sum(dtype=float))

    def damage(self, chunk: int, fault: str) -> pa.ArrowInvalid:
        """Return the error that names a chunk and its fault."""
        leaf, group = divmod(chunk, len(self.groups))
        name = self.leaves.column_name(leaf)
        return pa.ArrowInvalid(f"column {name!r} in row group {self.groups[group]} {fault}")

    def require(self, is_sound: Flags, fault: str, chunks: Ints | None = None) -> None:
        """Raise for the first of all chunks, or else of these ``chunks``, that is not sound."""
        if not is_sound.all():
            first = int(is_sound.argmin())
            raise self.damage(first if chunks is None else int(chunks[first]), fault)


def concatenated_ranges(firsts: Ints, counts: Ints) -> Ints:
    """Return the numbers of many ranges end to end, given the first and the count of each."""
    numbers: Ints = np.arange(counts.sum()) + (firsts - (counts.cumsum() - counts)).repeat(counts)
    return numbers
