"""A file of a scan while it is read: its footer, and which of its columns the kernels decode."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from spanmem.device.forks import cached_property
from spanmem.io.parquet.compression.decompression import CODECS
from spanmem.io.parquet.decoder.leaves import PagedColumn, Unsupported, paged_column
from spanmem.io.parquet.enums import LZ4_RAW
from spanmem.io.parquet.metadata.footer import ParquetFooter, read_footer_again
from spanmem.io.parquet.metadata.page_headers import PADDING_BYTES
from spanmem.io.parquet.reader.arrow_decoder import ParquetFileLayout
from spanmem.io.parquet.reader.planning import ParquetScanPlan
from spanmem.io.parquet.thrift.reader import ABSENT
from spanmem.table.layout import Ints, as_large

_IS_DECOMPRESSED = np.array([codec in CODECS for codec in range(LZ4_RAW + 1)])


class OpenParquetFile:
    """What the readers of one file share. Any thread may use it."""

    def __init__(self, plan: ParquetScanPlan, index: int, needed: Sequence[str]) -> None:
        self.plan = plan
        self.index = index
        self.file = plan.listing.files[index]
        self.needed = needed
        self.stored = plan.stored_columns(index, needed)
        """Those of the ``needed`` columns that must be decoded from the file."""
        self.remote: pa.NativeFile | None = None
        """The handle that all readers fetch from on an object store, where opening costs."""
        self._lock = threading.RLock()
        self._footer: ParquetFooter | None = None
        self._positions: dict[str, int] = {}

    def footer(self) -> ParquetFooter:
        """Read the footer, unless another reader has. Raise if it has changed since the plan."""
        with self._lock:
            if self._footer is None:
                self.remote = self.file.open() if self.file.place.system else None
                key = self.plan.footer_keys[self.index]
                footer = read_footer_again(self.file, key, self.remote)
                self._positions = {name: index for index, name in enumerate(footer.schema.names)}
                self._footer = footer
            return self._footer

    def byte_ranges(self, numbers: Sequence[int]) -> tuple[Ints, Ints]:
        """Return the starts and ends of all that may be read for some row groups."""
        footer = self.footer()
        leaves = [leaf for name in self.stored for leaf in footer.leaves_of[self._positions[name]]]
        chosen = np.ix_(numbers, leaves)
        starts = footer.chunks["start"][chosen].ravel()
        ends = starts + footer.chunks["total_compressed_size"][chosen].ravel() + PADDING_BYTES
        return starts, np.minimum(ends, self.file.size)

    def arrow_layout(self) -> ParquetFileLayout:
        """Return the footer as pyarrow's decoder takes it, which is slow the first time."""
        with self._lock:
            return self._arrow_layout

    def paged_columns(self) -> tuple[list[PagedColumn], dict[str, str]]:
        """Return the stored columns that the kernels can decode, and why not each of the others."""
        with self._lock:
            return self._paged_columns

    @cached_property
    def _arrow_layout(self) -> ParquetFileLayout:
        return ParquetFileLayout(self.footer(), self.plan.int96_unit)

    @cached_property
    def _paged_columns(self) -> tuple[list[PagedColumn], dict[str, str]]:
        footer = self.footer()
        has_codec, is_here = footer.derived("codecs and paths", partial(_codecs_and_paths, footer))
        columns, reasons = [], {}
        for name in self.stored:
            position = self._positions[name]
            try:
                if not (is_here and all(has_codec[leaf] for leaf in footer.leaves_of[position])):
                    raise Unsupported("its codec" if is_here else "pages in another file")
                if not _is_stored_alike(
                    footer.schema.field(position), self.plan.schema.field(name)
                ):
                    raise Unsupported("a conversion to another type")
                columns.append(paged_column(footer, position))
            except Unsupported as unsupported:
                reasons[name] = str(unsupported)
        return columns, reasons


def _codecs_and_paths(footer: ParquetFooter) -> tuple[list[bool], bool]:
    """Say which leaves have codecs that the kernels take, and whether all pages are in the file."""
    has_codec = np.all(_IS_DECOMPRESSED[footer.chunks["codec"]], axis=0).tolist()
    return has_codec, bool((footer.chunks["file_path"] == ABSENT).all())


def _is_stored_alike(stored: pa.Field, wanted: pa.Field) -> bool:
    """Say whether a file's column is the scan's as it is, with no conversion and no check."""
    is_same = (as_large(stored.type) or stored.type) == (as_large(wanted.type) or wanted.type)
    return bool(is_same and (wanted.nullable or not stored.nullable))
