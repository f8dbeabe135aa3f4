"""Converts Arrow arrays to record batches, by a recursive take that suits both NumPy and CuPy."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.interop import decimals
from spanmem.table.interop.c_data import CArray
from spanmem.table.interop.selection import ItemSelection
from spanmem.table.kernels import string_views
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout, offset_width
from spanmem.table.ops import borrowed_buffers
from spanmem.table.record_batch import RecordBatch, intern_dictionary

# These are taken through lists of indices, which are many times larger than the bytes taken.
_TAKEN_BY_INDEX = {ArrowLayout.LIST_VIEW, ArrowLayout.DENSE_UNION, ArrowLayout.RUN_ENDS}


@dataclass(frozen=True)
class CArraySource:
    """An Arrow array that ``owner`` keeps alive, on ``gpu`` or else on the host."""

    array: CArray
    owner: object
    gpu: Gpu | None

    def view(self, array: CArray, buffer: int, dtype: Any, count: int) -> Array:
        """View ``count`` values in a buffer of this array, or of one nested in it."""
        address = array.buffers[buffer] or 0
        nbytes = count * np.dtype(dtype).itemsize if address else 0
        return arrays.view(address, nbytes, self.owner, self.gpu).view(dtype)


def batches_from_arrow(
    runtime: Runtime,
    layout: PhysicalLayout,
    columns: list[CArraySource],
    all_rows: ItemSelection,
    max_bytes: int,
) -> Iterator[RecordBatch]:
    """Yield batches of at most ``max_bytes``, except for single rows that are larger.

    Values that already lie in the compute tier in our layout are borrowed, not copied.
    """
    if layout.arrow_layouts & _TAKEN_BY_INDEX:
        max_bytes //= 16
    # Cut by the bytes that every row takes. A part is cut again if its lists make it too large.
    mask_count = sum(node.mask >= 0 for node in layout.columns)
    row_bytes = int(layout.widths[layout.levels == 0].sum()) - mask_count
    step = max(max_bytes // max(row_bytes, 1), 1)
    pending = [  # a stack, with the first rows on top
        ItemSelection(all_rows.start + first, min(step, all_rows.count - first))
        for first in reversed(range(0, all_rows.count, step))
    ]
    while pending:
        rows = pending.pop()
        with Work(runtime) as work, work.arrays_in_budget():
            plan = _ImportPlan(layout, columns, rows, max_bytes)
            parts = min(-(-plan.nbytes // max_bytes), rows.count)
            batch = plan.build(work) if parts <= 1 else None
            del plan
            if work.gpu and columns and columns[0].gpu:
                stream = work.gpu.shared_handle(work.stream)
                runtime.memory.pools[Tier.DEVICE].keep_until_done(columns, stream)
        if batch:
            yield batch
            del batch
        else:
            cuts = [rows.start + rows.count * i // parts for i in range(parts + 1)]
            pending += reversed(
                [ItemSelection(start, end - start) for start, end in pairwise(cuts)]
            )


class _ImportPlan:
    """An _ImportPlan says how to fill each column buffer for some rows.

    Its `nbytes` is known before the bulk of the data moves. In its methods, ``items`` count from
    the start of an array's buffers, so they include the array's own offset.
    """

    def __init__(
        self,
        layout: PhysicalLayout,
        columns: list[CArraySource],
        rows: ItemSelection,
        max_bytes: int,
    ) -> None:
        self._layout = layout
        self._max_bytes = max_bytes
        self._gpu = columns[0].gpu if columns else None
        self._xp = arrays.namespace(self._gpu)
        self._counts = np.zeros(layout.level_count, np.int64)
        self._counts[0] = rows.count
        self._widths = layout.widths.copy()
        # A column buffer has either an array that is in our layout already, or a function that
        # fills it. Those must not refer to the plan, or the cycle would keep the source alive.
        self._ready: dict[int, Array] = {}
        self._fills: dict[int, Callable[[Array], object]] = {}
        self._dictionaries: list[_ImportPlan] = []
        self.nbytes = 0
        for node, column in zip(layout.columns, columns, strict=True):
            self._source = column
            self._add_node(node, column.array, rows)
        self.nbytes += int(layout.sizes(self._counts, self._widths).sum())

    def build(self, work: Work, *, is_dictionary: bool = False) -> RecordBatch:
        """Make the batch, in the source's tier. A dictionary borrows nothing, and gets a digest."""
        runtime, layout = work.runtime, self._layout
        tier = Tier.DEVICE if self._gpu else Tier.HOST
        sizes = layout.sizes(self._counts, self._widths)

        # Buffer 0 is our own, and takes whatever is not borrowed.
        buffer_indices = np.zeros_like(sizes)
        borrowed = []
        if not is_dictionary and tier is runtime.memory.compute_tier:
            for index, values in self._ready.items():
                alignment = min(int(self._widths[index]), 16)
                if values.size and arrays.address_of(values) % alignment == 0:
                    borrowed.append(borrowed_buffers.borrow(runtime, values))
                    buffer_indices[index] = len(borrowed)
        is_copied = buffer_indices == 0
        offsets, nbytes = layout.pack(self._counts, self._widths * is_copied)
        offsets[~is_copied] = 0

        block = work.allocate(int(nbytes), tier)
        packed = arrays.view(block.address, block.nbytes, None, self._gpu)
        copies = []
        for index in np.flatnonzero(sizes * is_copied).tolist():
            target = packed[offsets[index] : offsets[index] + sizes[index]]
            if index in self._ready:
                target[:] = self._ready[index].reshape(-1).view(np.uint8)
            else:
                self._fills[index](target)
            copies.append(target)

        dictionaries = tuple(
            intern_dictionary(runtime, plan.build(work, is_dictionary=True))
            for plan in self._dictionaries
        )
        digest = self._digest(copies, dictionaries) if is_dictionary else b""
        return RecordBatch(
            runtime=runtime,
            layout=layout,
            counts=self._counts,
            widths=self._widths,
            buffers=(work.make_spillable(block, tier), *borrowed),
            buffer_indices=buffer_indices,
            byte_offsets=offsets,
            dictionaries=dictionaries,
            digest=digest,
        )

    def _digest(self, column_buffers: list[Array], dictionaries: tuple[RecordBatch, ...]) -> bytes:
        if self._gpu:
            return os.urandom(16)  # not worth a trip to the host: it is then merely never shared
        digest = xxh3_128()
        shape = self._counts, self._widths, self._layout.levels, self._layout.child_levels
        for part in (*shape, *column_buffers):
            digest.update(part.data)
        digest.update(b"".join(dictionary.digest for dictionary in dictionaries))
        return digest.digest()

    def _add_node(self, node: LayoutNode, array: CArray, rows: ItemSelection) -> None:
        """Plan a node and its children, for ``rows`` that count from the array's offset."""
        self._counts[node.level] = rows.count
        items = rows.shifted(array.offset)
        valid = self._add_mask(node, array, items) if node.mask >= 0 else None
        children = [array.children[i].contents for i in range(array.n_children)]
        match node.arrow_layout:
            case ArrowLayout.BOOLEAN:
                self._ready[node.data] = self._unpack_bits(array, 1, items)
            case ArrowLayout.FIXED if self._widths[node.data] < node.type.byte_width:
                self._add_narrowed_decimals(node, array, items, valid)
            case ArrowLayout.FIXED:
                self._add_values(node.data, array, 1, items)
            case ArrowLayout.DICTIONARY:
                self._add_dictionary(node, array, items, valid)
            case ArrowLayout.BYTES:
                elements = self._add_offsets(node, array, items)
                self._add_text(node, array, 2, elements)
            case ArrowLayout.FIXED_BYTES:
                elements = self._add_even_offsets(node, items, node.type.byte_width)
                self._add_text(node, array, 1, elements)
            case ArrowLayout.BYTES_VIEW:
                self._add_string_views(node, array, items, valid)
            case ArrowLayout.LIST:
                elements = self._add_offsets(node, array, items)
                self._add_node(node.children[0], children[0], elements)
            case ArrowLayout.FIXED_LIST:
                elements = self._add_even_offsets(node, items, node.type.list_size)
                self._add_node(node.children[0], children[0], elements)
            case ArrowLayout.LIST_VIEW:
                starts = items.of(self._whole_buffer(array, 1, node.offset_dtype))
                lengths = items.of(self._whole_buffer(array, 2, node.offset_dtype))
                if valid is not None:
                    lengths = lengths * valid
                elements = self._add_runs(node, starts, lengths)
                self._add_node(node.children[0], children[0], elements)
            case ArrowLayout.STRUCT | ArrowLayout.SPARSE_UNION:
                if node.data >= 0:
                    self._add_values(node.data, array, 0, items)
                for child, values in zip(node.children, children, strict=True):
                    self._add_node(child, values, items)
            case ArrowLayout.DENSE_UNION:
                self._add_values(node.data, array, 0, items)
                codes = items.of(self._whole_buffer(array, 0, np.int8))
                starts = items.of(self._whole_buffer(array, 1, np.int32))
                variants = zip(node.type.type_codes, node.children, children, strict=True)
                for code, variant, values in variants:
                    elements = self._add_runs(variant, starts, codes == code)
                    self._add_node(variant.children[0], values, elements)
            case ArrowLayout.RUN_ENDS:
                run_ends, values = children
                ends = self._whole_buffer(run_ends, 1, f"i{node.type.run_end_type.byte_width}")
                ends = ends[run_ends.offset :].astype(np.int64)
                runs = self._xp.searchsorted(ends, items.index(self._xp), side="right")
                self._add_node(node.children[0], values, ItemSelection.at(runs))

    def _whole_buffer(self, array: CArray, buffer: int, dtype: Any, extra: int = 0) -> Array:
        """View a buffer that has a value for each item, and ``extra`` more."""
        return self._source.view(array, buffer, dtype, array.offset + array.length + extra)

    def _unpack_bits(self, array: CArray, buffer: int, items: ItemSelection) -> Array:
        if not items.count:
            return self._xp.zeros(0, np.uint8)
        bits = self._source.view(array, buffer, np.uint8, (array.offset + array.length + 7) // 8)
        if items.listed:
            index = items.index(self._xp)
            return ((bits[index >> 3] >> (index & 7)) & 1).astype(np.uint8)
        run = bits[items.start // 8 : (items.start + items.count + 7) // 8]
        return self._xp.unpackbits(run, bitorder="little")[items.start % 8 :][: items.count]

    def _add_mask(self, node: LayoutNode, array: CArray, items: ItemSelection) -> Array | None:
        """Plan a node's null mask and return it, or leave it out if no item is null."""
        if items.count and array.null_count and array.buffers[0]:
            valid = self._unpack_bits(array, 0, items)
            if not valid.all():
                self._ready[node.mask] = valid
                return valid
        self._widths[node.mask] = 0
        return None

    def _add_values(
        self, index: int, array: CArray, buffer: int, items: ItemSelection, length: int = 0
    ) -> None:
        """Plan column buffer ``index``. ``length`` is the source's, if that is not the array's."""
        width = int(self._widths[index])
        length = length or array.offset + array.length
        values = self._source.view(array, buffer, np.uint8, length * width).reshape(-1, width)
        if items.listed:
            copy = self._xp.copyto
            self._fills[index] = lambda out: copy(out, items.of(values).reshape(-1))
        else:
            self._ready[index] = items.of(values)

    def _add_narrowed_decimals(
        self, node: LayoutNode, array: CArray, items: ItemSelection, valid: Array | None
    ) -> None:
        type, width = node.type, node.type.byte_width
        nbytes = (array.offset + array.length) * width
        values = self._source.view(array, 1, np.uint8, nbytes).reshape(-1, width)
        self._fills[node.data] = lambda out: decimals.narrow(type, items.of(values), valid, out)

    def _add_text(
        self, node: LayoutNode, array: CArray, buffer: int, elements: ItemSelection
    ) -> None:
        (text,) = node.children
        self._counts[text.level] = elements.count
        if not elements.count:
            return
        if node.arrow_layout is ArrowLayout.FIXED_BYTES:
            length = (array.offset + array.length) * node.type.byte_width
        else:
            length = int(self._whole_buffer(array, 1, node.offset_dtype, extra=1)[-1])
        self._add_values(text.data, array, buffer, elements, length)

    def _add_string_views(
        self, node: LayoutNode, array: CArray, items: ItemSelection, valid: Array | None
    ) -> None:
        (text,) = node.children
        words = 4 * (array.offset + array.length)
        views = items.of(self._source.view(array, 1, np.int32, words).reshape(-1, 4))
        lengths = views[:, 0] if valid is None else views[:, 0] * valid
        offsets = self._add_lengths(node, lengths)
        self._counts[text.level] = int(offsets[-1])
        # The array's last buffer holds only the sizes of the others.
        addresses = [array.buffers[i] or 0 for i in range(2, array.n_buffers - 1)]
        data_buffers = self._xp.asarray(addresses, np.int64)
        flatten = partial(string_views.flatten, self._gpu, views, data_buffers, offsets)
        self._fills[text.data] = flatten

    def _add_dictionary(
        self, node: LayoutNode, array: CArray, items: ItemSelection, valid: Array | None
    ) -> None:
        def plan(entries: ItemSelection) -> _ImportPlan:
            layout = self._layout.dictionaries[node.dictionary]
            source = replace(self._source, array=array.dictionary.contents)
            return _ImportPlan(layout, [source], entries, self._max_bytes)

        self._add_values(node.data, array, 1, items)
        dictionary = plan(ItemSelection(0, array.dictionary.contents.length))
        if dictionary.nbytes > self._max_bytes // 2 and not node.type.ordered:
            # Too large to go with every batch, so keep only the entries in use.
            codes = items.of(self._whole_buffer(array, 1, f"u{self._widths[node.data]}"))
            used = self._xp.unique(codes if valid is None else codes[valid.view(bool)])
            self._ready[node.data] = self._xp.searchsorted(used, codes).astype(codes.dtype)
            dictionary = plan(ItemSelection.at(used.astype(np.int64)))
            self.nbytes += dictionary.nbytes
        self._dictionaries.append(dictionary)

    def _add_offsets(self, node: LayoutNode, array: CArray, items: ItemSelection) -> ItemSelection:
        """Plan a node's offsets from Arrow's, and return the elements that they point to."""
        if not items.count:
            return self._add_even_offsets(node, ItemSelection(0, 0), 0)
        offsets = self._whole_buffer(array, 1, node.offset_dtype, extra=1)
        if items.listed:
            starts = items.of(offsets)
            return self._add_runs(node, starts, items.shifted(1).of(offsets) - starts)
        offsets = replace(items, count=items.count + 1).of(offsets)
        first = int(offsets[0])
        elements = ItemSelection(first, int(offsets[-1]) - first)
        self._set_offsets(node, offsets, elements.count, first)
        return elements

    def _add_even_offsets(self, node: LayoutNode, items: ItemSelection, size: int) -> ItemSelection:
        """Plan the offsets of lists of ``size`` elements each, and return those elements."""
        offsets = self._xp.arange(items.count + 1) * size
        self._set_offsets(node, offsets, items.count * size)
        if items.listed:
            return ItemSelection.runs(self._xp, items.index(self._xp) * size, offsets)
        return ItemSelection(items.start * size, items.count * size)

    def _add_runs(self, node: LayoutNode, starts: Array, lengths: Array) -> ItemSelection:
        """Plan the offsets of lists that lie anywhere, and return their elements."""
        return ItemSelection.runs(self._xp, starts, self._add_lengths(node, lengths))

    def _add_lengths(self, node: LayoutNode, lengths: Array) -> Array:
        """Make a node's offsets from its lists' lengths, and return them as int64."""
        offsets = self._xp.zeros(len(lengths) + 1, np.int64)
        offsets[1:] = lengths
        self._xp.cumsum(offsets, out=offsets)
        self._set_offsets(node, offsets, int(offsets[-1]))
        return offsets

    def _set_offsets(self, node: LayoutNode, offsets: Array, total: int, first: int = 0) -> None:
        """Plan a node's offsets from some that count ``total`` elements, from ``first`` on."""
        width = self._widths[node.data] = offset_width(total)
        if first == 0 and offsets.itemsize == width:
            self._ready[node.data] = offsets
        else:
            subtract = self._xp.subtract
            self._fills[node.data] = lambda out: subtract(offsets, first, out.view(f"i{width}"))
