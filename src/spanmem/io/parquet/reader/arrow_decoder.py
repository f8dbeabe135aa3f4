"""Decodes row groups with pyarrow, in batches of about a given size, and says what that holds.

pyarrow takes a number of rows, and the footer says little of their size: a dictionary's entry may
stand for any number of values, and pages may be of any size. A *leaf* is one of Parquet's physical
columns, of which a nested column has several.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.io.parquet.metadata.footer import ParquetFooter, decoded_bytes
from spanmem.io.parquet.metadata.page_headers import PageHeader, walk_pages
from spanmem.io.parquet.reader import large_pages
from spanmem.table.layout import PhysicalLayout, as_large

_SAMPLE_ROWS = 16
_SHORT_ENTRY_BYTES = 128
_SMALL_CHUNK_BYTES = 8 << 20
_USUAL_PAGE_BYTES = 1 << 20
_READ_BUFFER_BYTES = 16 << 10  # for page headers; a larger page is read in one call
_LEAF_READER_BYTES = 32 << 10  # that buffer, and a decompressor's state
_ENTRY_POINTER_BYTES = 16  # pyarrow's, for each text in a dictionary


class ParquetFileLayout:
    """A file's footer, with its columns' leaves looked up by name."""

    def __init__(self, footer: ParquetFooter, int96_unit: str) -> None:
        self.int96_unit = int96_unit
        self.metadata = footer.metadata
        self.schema = footer.schema
        self.leaves = footer.leaves
        self.chunks = footer.chunks
        self.columns: dict[str, range] = {}
        """The leaves of each column, by name."""
        self.texts: dict[int, pa.Field] = {}
        """The flat columns of text or bytes, by leaf."""
        for field, own in zip(footer.schema, footer.leaves_of, strict=True):
            self.columns[field.name] = own
            if as_large(field.type) and self.leaves[own[0]].physical_type == "BYTE_ARRAY":
                self.texts[own[0]] = field

    def leaves_of(self, names: Sequence[str]) -> list[int]:
        """Return the leaves of some columns, in the file's order."""
        return sorted({leaf for name in names for leaf in self.columns[name]})


class ArrowDecoder:
    """Decodes any of the columns of some row groups of a file, one set of columns at a time."""

    def __init__(
        self, source: pa.NativeFile, layout: ParquetFileLayout, numbers: list[int], batch_bytes: int
    ) -> None:
        self._source = source
        self._layout = layout
        self._numbers = numbers
        self._batch_bytes = batch_bytes
        self._groups = [layout.metadata.row_group(number) for number in numbers]
        # For each leaf, the sizes of its largest chunks.
        self._max_stored_bytes = (
            layout.chunks["total_compressed_size"][numbers].max(axis=0).tolist()
        )
        self._max_plain_bytes = (
            layout.chunks["total_uncompressed_size"][numbers].max(axis=0).tolist()
        )
        self._rows: int = sum(group.num_rows for group in self._groups)
        self._pages: dict[int, list[list[PageHeader]]] = {}  # by leaf and row group, where listed
        self._readers: dict[bool, pq.ParquetReader] = {}

    def held_bytes(self, names: Sequence[str], enough: int) -> dict[str, int]:
        """Return the most memory that pyarrow holds for each column, apart from the batch.

        A chunk may be a single page. Only if that would come to more than ``enough`` bytes are the
        page headers of large chunks read.
        """
        columns = self._layout.columns
        held = {leaf: self._held_by(leaf) for leaf in self._layout.leaves_of(names)}
        if sum(held.values()) > enough:
            for leaf in [leaf for leaf in held if self._max_plain_bytes[leaf] > _USUAL_PAGE_BYTES]:
                self._list_pages(leaf)
                held[leaf] = self._held_by(leaf)
            for name in names:
                listed = [leaf for leaf in columns[name] if leaf in self._pages]
                # A column of Arrow's dictionary type gathers its plain values in its dictionary.
                if listed and PhysicalLayout([self._layout.schema.field(name).type]).dictionaries:
                    held |= {leaf: held[leaf] + self._uncoded_bytes(leaf) for leaf in listed}
        return {name: sum(held[leaf] for leaf in columns[name]) for name in names}

    def held_by_large_pages(self, names: Sequence[str]) -> int | None:
        """Return the memory that `decode_large_pages` holds, or None if it cannot decode these."""
        leaves = self._layout.leaves_of(names)
        if len(leaves) != 1 or leaves[0] not in self._layout.texts or leaves[0] not in self._pages:
            return None
        codecs = [chunk.compression for chunk in self._chunks(leaves[0])]
        chunks = list(zip(self._pages[leaves[0]], codecs, strict=True))
        if not all(large_pages.can_decode(*chunk) for chunk in chunks):
            return None
        return max(large_pages.held_bytes(*chunk) for chunk in chunks)

    def decode_large_pages(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Decode one text column, with no copy of its pages."""
        (leaf,) = self._layout.leaves_of(names)
        field = self._layout.texts[leaf]
        optional = self._layout.leaves[leaf].max_definition_level > 0
        for pages, chunk in zip(self._pages[leaf], self._chunks(leaf), strict=True):
            codec = chunk.compression
            for values in large_pages.decode(
                self._source, pages, codec, optional, self._batch_bytes
            ):
                yield pa.record_batch([values.view(as_large(field.type))], [field.name])

    def decode(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Decode some columns with pyarrow. They come in any order, and any text may be large.

        Text that is stored as codes is read as a dictionary and expanded here, which is faster,
        and bounds what long entries take.
        """
        leaves = self._layout.leaves_of(names)
        # pyarrow stops at the footer's number of rows, and would not miss any beyond it.
        for chunk in self._chunks(min(leaves, key=self._max_stored_bytes.__getitem__)):
            list(walk_pages(self._source, chunk))
        text_leaves = [leaf for leaf in leaves if leaf in self._layout.texts]
        coded, longest = self._classify_texts(text_leaves)
        sizes = self._batch_rows(leaves, longest, self._unstated_row_bytes(names), coded)
        plain = [leaf for leaf in leaves if leaf not in coded]
        if not coded:
            yield from self._read(plain, sizes)
            return
        # A reader of their own, since dictionaries end a batch at the end of each row group.
        fields = [self._layout.texts[leaf] for leaf in sorted(coded)]
        codes = self._read(sorted(coded), [max(sizes)], as_dictionaries=True)
        if not plain:
            for record in codes:
                yield from _expand(record.select([]), record, fields, self._batch_bytes)
            return
        ahead = pa.Table.from_batches([_next_record(codes)])
        for record in self._read(plain, sizes):
            while len(ahead) < len(record):
                ahead = pa.Table.from_batches([*ahead.to_batches(), _next_record(codes)])
            own, ahead = ahead[: len(record)], ahead[len(record) :]
            yield from _expand(record, own, fields, self._batch_bytes)

    def _read(
        self,
        leaves: list[int],
        sizes: Sequence[int],
        numbers: list[int] | None = None,
        as_dictionaries: bool = False,
    ) -> Iterator[pa.RecordBatch]:
        """Yield batches with these numbers of rows at most, and any more with the last."""
        reader = self._reader(as_dictionaries)
        upcoming = iter(sizes)
        size = next(upcoming)
        for record in reader.iter_batches(size, numbers or self._numbers, leaves, False):
            size = next(upcoming, size)
            reader.set_batch_size(size)
            taken = [record]
            del record
            yield taken.pop()  # so that no local keeps the batch alive meanwhile

    def _reader(self, as_dictionaries: bool) -> pq.ParquetReader:
        """Return the reader of one kind. Opening takes time for every column, so it is kept."""
        if as_dictionaries not in self._readers:
            reader = self._readers[as_dictionaries] = pq.ParquetReader()
            reader.open(
                self._source,
                metadata=self._layout.metadata,
                read_dictionary=list(self._layout.texts) if as_dictionaries else None,
                coerce_int96_timestamp_unit=self._layout.int96_unit,
                pre_buffer=False,
                buffer_size=_READ_BUFFER_BYTES,
                page_checksum_verification=True,
                arrow_extensions_enabled=True,
            )
        return self._readers[as_dictionaries]

    def _chunks(self, leaf: int) -> list[Any]:
        """Return the metadata of a leaf's column chunk in each row group."""
        return [group.column(leaf) for group in self._groups]

    def _list_pages(self, leaf: int) -> list[PageHeader]:
        """Read, once, the page headers of a leaf in all row groups."""
        if leaf not in self._pages:
            chunks = self._chunks(leaf)
            self._pages[leaf] = [list(walk_pages(self._source, chunk)) for chunk in chunks]
        return [page for pages in self._pages[leaf] for page in pages]

    def _held_by(self, leaf: int) -> int:
        """Return pyarrow's bytes for a leaf: a page stored and decompressed, and a dictionary."""
        if leaf not in self._pages:
            return int(
                _LEAF_READER_BYTES + self._max_stored_bytes[leaf] + 2 * self._max_plain_bytes[leaf]
            )
        pages = self._list_pages(leaf)
        is_text = self._layout.leaves[leaf].physical_type == "BYTE_ARRAY"
        pointer_bytes = _ENTRY_POINTER_BYTES if is_text else 0
        dictionaries = [
            page.plain_bytes + pointer_bytes * page.values for page in pages if page.is_dictionary
        ]
        stored = max(page.stored_bytes for page in pages)
        plain = max(page.plain_bytes for page in pages)
        return _LEAF_READER_BYTES + stored + plain + max(dictionaries, default=0)

    def _classify_texts(self, texts: list[int]) -> tuple[set[int], dict[int, int]]:
        """Return the leaves to read as dictionaries, and the longest entries of some others."""
        coded = {leaf for leaf in texts if all(map(_is_all_codes, self._chunks(leaf)))}
        others = [leaf for leaf in texts if leaf not in coded]
        longest = self._longest_entries(others)
        for leaf in others:
            if longest.get(leaf, 0) > _SHORT_ENTRY_BYTES and self._can_stay_coded(leaf):
                coded.add(leaf)
                del longest[leaf]
            elif leaf not in longest and self._has_large_dictionary(leaf):
                self._list_pages(leaf)  # so that its codes count as average entries
        return coded, longest

    def _longest_entries(self, texts: list[int]) -> dict[int, int]:
        """Return the longest entry's bytes, for the text columns whose dictionaries could matter.

        A large dictionary is left out, since pyarrow would make more copies of it.
        """
        longest: dict[int, int] = {}
        for number, group in zip(self._numbers, self._groups, strict=True):
            suspects = [leaf for leaf in texts if self._may_overfill_batch(group.column(leaf))]
            if not suspects:
                continue
            # The first row comes with the whole dictionary.
            first = _next_record(self._read(suspects, [1], [number], as_dictionaries=True))
            for leaf, column in zip(suspects, first.columns, strict=True):
                found = pc.max(_lengths(column.dictionary)).as_py() or 0
                longest[leaf] = max(longest.get(leaf, 0), found)
        return longest

    def _has_large_dictionary(self, leaf: int) -> bool:
        return any(self._dictionary_bytes(c) > _SMALL_CHUNK_BYTES for c in self._chunks(leaf))

    def _may_overfill_batch(self, chunk: Any) -> bool:
        """Say whether a chunk has a small dictionary, whose entries could overfill a batch."""
        nbytes = self._dictionary_bytes(chunk)
        return nbytes <= _SMALL_CHUNK_BYTES and self._rows * nbytes > self._batch_bytes

    def _dictionary_bytes(self, chunk: Any) -> int:
        """Return the size of a chunk's dictionary, or of the whole chunk if that is small."""
        if not chunk.has_dictionary_page:
            return 0
        if chunk.total_uncompressed_size <= _SMALL_CHUNK_BYTES:
            return int(chunk.total_uncompressed_size)
        return next(walk_pages(self._source, chunk)).plain_bytes

    def _can_stay_coded(self, leaf: int) -> bool:
        """Say whether a text column has few plain values, which would all join its dictionary."""
        if leaf not in self._pages and self._max_plain_bytes[leaf] <= _SMALL_CHUNK_BYTES:
            return True
        self._list_pages(leaf)
        return self._uncoded_bytes(leaf) <= 2 * _USUAL_PAGE_BYTES

    def _uncoded_bytes(self, leaf: int) -> int:
        """Return the most bytes that one of a leaf's chunks has in its dictionary and as values."""
        return max(
            sum(page.plain_bytes for page in pages if not page.holds_codes)
            for pages in self._pages[leaf]
        )

    def _unstated_row_bytes(self, names: Sequence[str]) -> float:
        """Estimate from their first rows what nested columns take beyond what the footer says."""
        described = self._layout.leaves
        nested = [
            name
            for name in names
            if any(_is_nested(described[leaf]) for leaf in self._layout.columns[name])
            if not any(self._has_large_page(leaf) for leaf in self._layout.columns[name])
        ]
        if not nested:
            return 0
        leaves = self._layout.leaves_of(nested)
        stated = self._stated_row_bytes(leaves)
        rows = min(max(int(self._batch_bytes / stated), 1), _SAMPLE_ROWS)
        sample = _next_record(self._read(leaves, [rows], self._numbers[:1]))
        return float(max(sample.nbytes / len(sample) - stated, 0))

    def _has_large_page(self, leaf: int) -> bool:
        return leaf in self._pages and self._held_by(leaf) > _SMALL_CHUNK_BYTES

    def _stated_row_bytes(self, leaves: list[int]) -> float:
        """Return the bytes of a row in some leaves by the footer, in the widest row group."""
        described = self._layout.leaves
        sizes = (
            sum(stated_bytes(group.column(leaf), described[leaf]) for leaf in leaves)
            / group.num_rows
            for group in self._groups
        )
        return float(max(*sizes, 1))

    def _batch_rows(
        self, leaves: list[int], longest: dict[int, int], row_bytes: float, coded: set[int]
    ) -> list[int]:
        """Return each batch's rows. Where pages are listed, batches follow their sizes."""
        listed = [
            leaf
            for leaf in leaves
            if leaf in self._pages and leaf not in coded
            if self._layout.leaves[leaf].physical_type == "BYTE_ARRAY"
        ]
        others = sorted(set(leaves) - set(listed))
        row_bytes += self._stated_row_bytes(others) + sum(longest.get(leaf, 0) for leaf in others)
        curves = [self._bytes_by_row(leaf, longest.get(leaf)) for leaf in listed]
        rows = np.unique(np.concatenate([[0, self._rows], *(curve[0] for curve in curves)]))
        nbytes = rows * row_bytes + sum(np.interp(rows, *curve) for curve in curves)

        # ``nbytes`` is now the decoded size up to each of ``rows``. Cut it into equal parts.
        count = min(math.ceil(nbytes[-1] / self._batch_bytes), self._rows)
        ends = np.interp(np.linspace(0, nbytes[-1], count + 1), nbytes, rows)
        sizes: list[int] = np.diff(np.unique(np.ceil(ends).astype(np.int64))).tolist()
        return sizes

    def _bytes_by_row(self, leaf: int, entry_bytes: int | None) -> tuple[list[float], list[float]]:
        """Return the rows, and the decoded bytes, up to the end of each page of a leaf of texts.

        A code stands for ``entry_bytes``, or else for an average entry. A page of lists does not
        say how many rows it has, so it is given its share of them.
        """
        rows, nbytes = [0.0], [0.0]
        for group, pages in zip(self._groups, self._pages[leaf], strict=True):
            rows_per_value = group.num_rows / group.column(leaf).num_values
            code_bytes = entry_bytes or pages[0].plain_bytes / max(pages[0].values, 1)
            for page in pages:
                if not page.is_dictionary:
                    text = page.values * code_bytes if page.holds_codes else page.plain_bytes
                    rows.append(min(rows[-1] + page.values * rows_per_value, self._rows))
                    nbytes.append(nbytes[-1] + 16 * page.values + text)
        return rows, nbytes


def stated_bytes(chunk: Any, leaf: Any) -> int:
    """Estimate a column chunk's decoded size from its metadata."""
    return decoded_bytes(leaf, chunk.num_values, chunk.total_uncompressed_size)


def _is_nested(leaf: Any) -> bool:
    return bool(leaf.max_definition_level > 1 or leaf.max_repetition_level)


def _next_record(records: Iterator[pa.RecordBatch]) -> pa.RecordBatch:
    record = next(records, None)
    if record is None:
        raise pa.ArrowInvalid("a column has fewer rows than its footer states")
    return record


def _is_all_codes(chunk: Any) -> bool:
    """Say whether a chunk is too small to hold plain values, which take at least four bytes."""
    return (
        chunk.has_dictionary_page
        and chunk.total_uncompressed_size <= min(3 * chunk.num_values, _SMALL_CHUNK_BYTES)
        and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    )


def _lengths(entries: pa.Array) -> pa.Array:
    return pc.binary_length(entries.cast(pa.large_binary()))


def _expand(
    record: pa.RecordBatch, codes: Any, fields: list[pa.Field], batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield slices of ``record``, with the text that the same rows of ``codes`` stand for."""
    columns = [_in_one_piece(codes[field.name]) for field in fields]
    lengths = [_lengths(column.dictionary) for column in columns]
    starts = [0]
    max_row_bytes = sum(pc.max(entry_lengths).as_py() or 0 for entry_lengths in lengths)
    if len(record) * max_row_bytes > batch_bytes:
        sizes = np.zeros(len(record), np.int64)
        for entry_lengths, column in zip(lengths, columns, strict=True):
            sizes += entry_lengths.take(column.indices).fill_null(0).to_numpy()
        starts = np.flatnonzero(np.diff(sizes.cumsum() // batch_bytes, prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(record)]):
        arrays = record[start:end].columns
        for field, column in zip(fields, columns, strict=True):
            entries = column.dictionary.cast(pa.large_binary()).view(as_large(field.type))
            arrays.append(entries.take(column.indices[start:end]))
        yield pa.RecordBatch.from_arrays(arrays, record.schema.names + [f.name for f in fields])


def _in_one_piece(column: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    if isinstance(column, pa.Array):
        return column
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
