"""Encodes a record batch as the uncompressed pages of a row group, on either device.

leaves.py finds a schema's leaf columns, and chunk_table.py describes them in the tables of
structs.py. Each kernel takes all pages of all columns at once:

1. ``shred_pages`` cuts the rows into pages, and computes their levels.
2. ``build_dictionaries`` and ``measure_pages`` find what each encoding would take.
3. The host chooses the encodings (choice.py), and gives each page its place.
4. ``encode_pages`` writes the pages, and ``find_extremes`` and ``put_statistics`` the statistics.
"""

from dataclasses import dataclass

import numpy as np

from spanmem.device.kernels.arguments import Records
from spanmem.device.kernels.module import KernelModule
from spanmem.io.parquet import enums
from spanmem.io.parquet.scratch import padded_sizes, starts_of, zeroed_table
from spanmem.io.parquet.writer.encoding import structs
from spanmem.io.parquet.writer.encoding.choice import EncodingChooser
from spanmem.io.parquet.writer.encoding.chunk_table import ChunkTable
from spanmem.memory.buffer import Buffer
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

KERNELS = KernelModule(__file__)
_PAGE_EXTRA_BYTES = 64
"""Room for the headers of a page's levels and values, or for a short text's copy to run over."""
_RUN_HEADER_BYTES = 2
_MAX_PAGE_BYTES = 2000 << 20  # A header's int32 must hold its size, even if compression adds some.


@dataclass(frozen=True)
class Extremes:
    """A column chunk's least and greatest value, in the plain encoding but without a length."""

    least: bytes
    greatest: bytes


@dataclass(frozen=True)
class EncodedPages:
    """The pages of a row group, in the file's order.

    ``table`` has their `OutputPage`s, in which each ``target`` is an offset into ``data``.
    ``extremes`` has an entry for each column chunk.
    """

    data: Buffer
    table: Records
    extremes: list[Extremes | None]


def encode_row_group(work: Work, plan: ChunkTable, chooser: EncodingChooser) -> EncodedPages:
    """Encode a batch that has rows. On a GPU this waits for the kernels."""
    chunks = plan.build(work)
    data_pages = _data_pages(work, chunks)
    for kernel in ("shred_pages", "build_dictionaries", "measure_pages"):
        _run_on_pages(work, kernel, data_pages, chunks)
    work.synchronize()
    if data_pages["has_forbidden_null"].any():
        leaf = plan.leaves[data_pages["chunk"][data_pages["has_forbidden_null"].argmax()]]
        raise ValueError(f"column {leaf.name!r} has nulls, but is declared not nullable")

    pages = _final_pages(work, chunks, data_pages, chooser.choose(chunks, data_pages))
    capacities = _page_capacities(chunks, pages)
    if capacities.max() > _MAX_PAGE_BYTES:
        raise plan.leaves[pages["chunk"][capacities.argmax()]].too_long_error()
    output = work.allocate(int(capacities.sum()))
    pages["target"] = output.address + starts_of(capacities)
    statistics = _Statistics(work, chunks, pages)
    _run_on_pages(work, "encode_pages", pages, chunks)
    _run_on_pages(work, "find_extremes", pages, chunks)
    KERNELS.run(work, "put_statistics", len(chunks), chunks.ctypes.data, tile=1)
    work.synchronize()

    table = pages.copy()
    table["target"] -= output.address
    return EncodedPages(work.make_spillable(output), table, statistics.read())


def _run_on_pages(work: Work, kernel: str, pages: Records, chunks: Records) -> None:
    KERNELS.run(work, kernel, len(pages), pages.ctypes.data, chunks.ctypes.data, tile=1)


def _data_pages(work: Work, chunks: Records) -> Records:
    """Return a table of every chunk's data pages, which have only their numbers so far."""
    page_counts = chunks["page_count"]
    pages = zeroed_table(work, int(page_counts.sum()), structs.PAGE_DTYPE)
    pages["chunk"] = np.arange(len(chunks)).repeat(page_counts)
    pages["number"] = np.arange(len(pages)) - starts_of(page_counts).repeat(page_counts)
    return pages


def _final_pages(work: Work, chunks: Records, data_pages: Records, encodings: Ints) -> Records:
    """Put the dictionary pages in, and leave out the pages that a long row has left empty."""
    data_pages["encoding"] = encodings[data_pages["chunk"]]
    kept = data_pages[data_pages["level_count"] > 0]

    coded = np.flatnonzero(encodings == enums.RLE_DICTIONARY)
    dictionary_pages = np.zeros(len(coded), structs.PAGE_DTYPE)
    dictionary_pages["chunk"] = coded
    dictionary_pages["number"] = structs.NONE
    dictionary_pages["selection"] = chunks["entries"][coded]
    dictionary_pages["value_count"] = chunks["entry_count"][coded]
    dictionary_pages["plain_bytes"] = chunks["entry_bytes"][coded]
    dictionary_pages["encoding"] = enums.PLAIN

    pages: Records = work.host_array(len(kept) + len(coded), structs.PAGE_DTYPE)
    pages[:] = np.insert(kept, np.searchsorted(kept["chunk"], coded), dictionary_pages)
    return pages


def _page_capacities(chunks: Records, pages: Records) -> Ints:
    """Return room enough for each page."""

    def run_bytes(counts: Ints, bits: Ints) -> Ints:
        run_counts = -(-counts // structs.TILE_VALUES)
        return -(-counts // 8) * bits + run_counts * _RUN_HEADER_BYTES

    own_chunks = pages["chunk"]
    capacities = np.select(
        [pages["encoding"] == enums.RLE_DICTIONARY, pages["encoding"] == enums.DELTA_BINARY_PACKED],
        [run_bytes(pages["value_count"], chunks["code_bits"][own_chunks]), pages["delta_bytes"]],
        default=pages["plain_bytes"],
    )
    for max_levels in (chunks["max_repetition"], chunks["max_definition"]):
        _, bit_lengths = np.frexp(max_levels)
        capacities += run_bytes(pages["level_count"], bit_lengths[own_chunks])
    return padded_sizes(capacities + _PAGE_EXTRA_BYTES)


class _Statistics:
    """The memory in which the kernels find each chunk's extremes. Making it fills in the tables."""

    def __init__(self, work: Work, chunks: Records, pages: Records) -> None:
        self._chunks = chunks
        candidates = work.allocate(8 * len(pages)).address
        page_counts = np.bincount(pages["chunk"])
        pages["candidates"] = candidates + 8 * np.arange(len(pages))
        chunks["candidates"] = candidates + 8 * starts_of(page_counts)
        chunks["candidate_count"] = 2 * page_counts

        is_text = chunks["kind"] >= structs.TEXT
        capacities = np.where(is_text, structs.MAX_EXTREME_BYTES, chunks["size"])
        self._values = work.host_array(2 * int(capacities.sum()), np.uint8)
        chunks["least"] = self._values.ctypes.data + 2 * starts_of(capacities)
        chunks["greatest"] = chunks["least"] + capacities

    def read(self) -> list[Extremes | None]:
        """Return each chunk's extremes, once the kernels have run."""
        extremes = zip(self._read_values("least"), self._read_values("greatest"), strict=True)
        have_extremes = self._chunks["least_bytes"] != structs.NONE
        return [
            Extremes(least, greatest) if has_extremes else None
            for (least, greatest), has_extremes in zip(extremes, have_extremes, strict=True)
        ]

    def _read_values(self, field: str) -> list[bytes]:
        starts = self._chunks[field] - self._values.ctypes.data
        ends = starts + np.maximum(self._chunks[f"{field}_bytes"], 0)
        return [self._values[start:end].tobytes() for start, end in zip(starts, ends, strict=True)]
