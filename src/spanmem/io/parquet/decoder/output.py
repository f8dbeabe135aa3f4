"""Lays out a batch for pages that have been measured, and has the kernels fill it."""

import numpy as np

from spanmem.device import arrays
from spanmem.io.parquet.decoder.chunks import Flags
from spanmem.io.parquet.decoder.faults import FAULTS
from spanmem.io.parquet.decoder.kernels import KERNELS, structs
from spanmem.io.parquet.decoder.leaves import NO_BUFFER, LeafTable
from spanmem.io.parquet.decoder.measuring import BatchPages
from spanmem.io.parquet.decoder.page_listing import TooLarge
from spanmem.io.parquet.scratch import allocate_parts, starts_of, zeroed_table
from spanmem.memory.block import MemoryBlock
from spanmem.runtime.scalars import allocate_filled
from spanmem.runtime.work import Work
from spanmem.table.layout import BUFFER_ALIGNMENT, Ints
from spanmem.table.record_batch import RecordBatch

_MAX_ITEMS = (1 << 31) - 1


class BatchBuilder:
    """Decodes the kept rows of some pages into one batch. Use it for one call of `build`.

    The text of all columns lies in one buffer, since its size is known last, and all else in
    another.
    """

    def __init__(
        self, work: Work, pages: BatchPages, leaves: LeafTable, rows: int, max_bytes: int
    ) -> None:
        self._work = work
        self._pages = pages
        self._leaves = leaves
        self._rows = rows
        self._max_bytes = max_bytes
        self._layout = leaves.layout
        self._counts = np.zeros(self._layout.level_count, np.int64)
        self._widths = self._layout.widths.copy()
        self._is_text = leaves.records["conversion"] == structs.TEXT
        self._slots = pages.totals["slots"].copy()
        self._definitions = pages.totals["definitions"].copy()
        """A bit for each definition level that occurs in a leaf."""

    def build(self) -> RecordBatch:
        """Raise `TooLarge` if several rows need more than ``max_bytes``. Text is only queued."""
        self._count_items()
        needed_masks = self._choose_masks()
        byte_offsets, nbytes = self._layout.pack(self._counts, self._widths)
        self._check_size()

        # The kernels write nothing for a null.
        has_nulls = (self._definitions != 1 << self._leaves.records["max_definition"]).any()
        work = self._work
        blocks = [allocate_filled(work, int(nbytes)) if has_nulls else work.allocate(int(nbytes))]
        self._describe_leaves(blocks[0].address + byte_offsets, needed_masks)
        self._decode_pages()

        buffer_indices = np.zeros_like(byte_offsets)
        if self._is_text.any():
            text_buffers = self._leaves.values_buffers[self._is_text]
            block, byte_offsets[text_buffers] = self._copy_text()
            blocks.append(block)
            buffer_indices[text_buffers] = 1
        return RecordBatch(
            runtime=work.runtime,
            layout=self._layout,
            counts=self._counts,
            widths=self._widths,
            buffers=tuple(map(work.make_spillable, blocks)),
            buffer_indices=buffer_indices,
            byte_offsets=byte_offsets,
        )

    def _require(self, is_sound: Flags, fault: str) -> None:
        """Raise for the first leaf that is not sound."""
        ranges = self._pages.ranges
        ranges.chunks.require(is_sound, fault, ranges.chunk[ranges.first_of_leaf])

    def _count_items(self) -> None:
        """Count the items on each level, except for the bytes of text."""
        leaves, records, levels = self._leaves, self._leaves.records, self._layout.levels
        has_offsets = leaves.offsets_buffers != NO_BUFFER
        slot_levels = levels[np.where(has_offsets, leaves.offsets_buffers, leaves.values_buffers)]
        self._counts[slot_levels] = self._slots
        self._counts[0] = self._rows
        agrees = self._counts[slot_levels] == self._slots
        self._require(agrees, "has fields with different numbers of values")

        is_fixed = records["conversion"] == structs.FIXED_BYTES
        fixed_bytes = self._slots * records["width"]
        self._counts[levels[leaves.values_buffers[is_fixed]]] = fixed_bytes[is_fixed]

        sizes = records["list_size"]
        has_empty_list = (self._definitions << 1 >> records["slot_definition"] & 1) == 1
        has_its_size = (self._slots == self._rows * sizes) & ~has_empty_list
        self._require((sizes == 0) | has_its_size, FAULTS[structs.BAD_LIST_SIZE])

    def _choose_masks(self) -> Flags:
        """Leave out the masks under which nothing is null. Return which of the leaves' stay."""
        leaves, layout = self._leaves, self._layout
        records = leaves.records[leaves.mask_leaves]

        # In a list, a level below the slots' makes no item, unless the list has a fixed size.
        makes_no_item = (leaves.mask_is_in_list == 1) & (records["list_size"] == 0)
        lowest = records["slot_definition"] * makes_no_item
        null_levels = (1 << leaves.mask_definitions) - (1 << lowest)
        is_needed: Flags = self._definitions[leaves.mask_leaves] & null_levels != 0

        is_kept = layout.is_offsets.astype(np.bool_)
        is_kept[leaves.values_buffers] = True
        is_kept[leaves.mask_buffers[is_needed]] = True
        self._widths *= is_kept
        return is_needed

    def _check_size(self) -> None:
        fits = self._counts.max() <= _MAX_ITEMS
        if self._rows == 1 and not fits:
            raise OverflowError("a row has a list or a text with 2^31 items or more; split it")
        nbytes = self._layout.sizes(self._counts, self._widths).sum()
        if self._rows > 1 and not (fits and nbytes <= self._max_bytes):
            raise TooLarge

    def _describe_leaves(self, addresses: Ints, needed_masks: Flags) -> None:
        """Tell each leaf where its column buffers lie."""
        leaves, table = self._leaves, self._pages.leaf_table
        table[:] = leaves.records
        table["rows"] = self._rows
        table["slots"] = self._slots
        table["values"] = addresses[leaves.values_buffers]
        table["offsets"] = addresses[leaves.offsets_buffers] * (leaves.offsets_buffers != NO_BUFFER)
        table["list_offsets"] = addresses[leaves.list_buffers] * (leaves.list_buffers != NO_BUFFER)
        sizes = np.stack([8 * self._slots * self._is_text, self._pages.totals["scratch_bytes"]])
        table["text_sources"], table["scratch"] = allocate_parts(self._work, sizes)
        if not needed_masks.any():
            return
        masks = zeroed_table(self._work, int(needed_masks.sum()), structs.NULL_MASK)
        masks["mask"] = addresses[leaves.mask_buffers[needed_masks]]
        masks["definition"] = leaves.mask_definitions[needed_masks]
        masks["is_in_list"] = leaves.mask_is_in_list[needed_masks]
        counts = np.bincount(leaves.mask_leaves[needed_masks], minlength=len(leaves))
        table["mask_count"] = counts
        table["masks"] = arrays.address_of(masks) + starts_of(counts) * masks.itemsize

    def _decode_pages(self) -> None:
        """Run `decode_pages`, and wait for that."""
        work, pages = self._work, self._pages
        max_present = int(pages.totals["max_present"].max())
        words = 0 if work.gpu else work.allocate(8 * max_present).address
        KERNELS.run(work, "decode_pages", pages.count, pages.table, words, tile=1)
        pages.wait_for_totals()

    def _copy_text(self) -> tuple[MemoryBlock, Ints]:
        """Queue `copy_text`. Return the block of text, and each text leaf's offset in it."""
        work, pages = self._work, self._pages
        sizes = pages.totals["text_bytes"][self._is_text]
        self._counts[self._layout.levels[self._leaves.values_buffers[self._is_text]]] = sizes
        self._check_size()
        sizes = (sizes + BUFFER_ALIGNMENT - 1) & -BUFFER_ALIGNMENT
        offsets = starts_of(sizes)
        block = work.allocate(int(sizes.sum()))
        pages.leaf_table["values"][self._is_text] = block.address + offsets
        KERNELS.run(work, "copy_text", pages.count, pages.table, tile=1)
        return block, offsets
