"""Arrow arrays into batches, by a recursive take that is the same for NumPy and CuPy."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.device.gpu import Gpu
from spanmem.memory.buffer import Tier
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.batch_data import BatchData, intern_dictionary
from spanmem.table.interop.c_data import CArray
from spanmem.table.interop.selection import ItemSelection
from spanmem.table.kernels import string_views
from spanmem.table.layout import ArrowLayout, LayoutNode, PhysicalLayout
from spanmem.table.ops import ownership

# These are taken through lists of indices, which are many times larger than the bytes taken.
_INDEXED = {ArrowLayout.LIST_VIEW, ArrowLayout.DENSE_UNION, ArrowLayout.RUN_ENDS}


@dataclass(frozen=True)
class CArraySource:
    """An Arrow array that ``owner`` keeps alive, on ``gpu`` or else on the host."""

    array: CArray
    owner: object
    gpu: Gpu | None

    def values(self, array: CArray, buffer: int, dtype: Any, count: int) -> Array:
        address = array.buffers[buffer] or 0
        nbytes = count * np.dtype(dtype).itemsize if address else 0
        return arrays.view(address, nbytes, self.owner, self.gpu).view(dtype)


def batches_from_arrow(
    runtime: Runtime,
    form: PhysicalLayout,
    columns: list[CArraySource],
    whole: ItemSelection,
    limit: int,
) -> Iterator[BatchData]:
    """Batches of at most ``limit`` bytes, except for single rows that are larger.

    Values that already lie in the compute tier in our layout are borrowed, not copied.
    """
    if form.arrow_layouts & _INDEXED:
        limit //= 16
    row_bytes = int(form.widths[form.levels == 0].sum()) - sum(c.mask >= 0 for c in form.columns)
    step = max(limit // max(row_bytes, 1), 1)
    starts = reversed(range(0, whole.count, step))
    pending = [ItemSelection(whole.start + at, min(step, whole.count - at)) for at in starts]
    while pending:
        rows = pending.pop()
        with Work(runtime) as work, work.arrays_in_budget():
            plan = _ImportPlan(form, columns, rows, limit)
            parts = min(-(-plan.nbytes // limit), rows.count)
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
            pending += [
                ItemSelection(cuts[i], cuts[i + 1] - cuts[i]) for i in reversed(range(parts))
            ]


class _ImportPlan:
    """How to fill each strip for some rows. Sizes are known before the bulk of the data moves."""

    def __init__(
        self, form: PhysicalLayout, columns: list[CArraySource], rows: ItemSelection, limit: int
    ) -> None:
        self._form, self._limit = form, limit
        self._gpu = columns[0].gpu if columns else None
        self._xp = arrays.namespace(self._gpu)
        self._counts = np.zeros(form.level_count, np.int64)
        self._counts[0] = rows.count
        self._widths = form.widths.copy()
        self._whole: dict[int, Array] = {}
        # These must not refer to the plan, or the cycle would keep the source alive.
        self._fills: dict[int, Callable[[Array], object]] = {}
        self._dictionaries: list[_ImportPlan] = []
        self.nbytes = 0
        for node, column in zip(form.columns, columns, strict=True):
            self._source = column
            self._take(node, column.array, rows)
        self.nbytes += int(form.sizes(self._counts, self._widths).sum())

    def build(self, work: Work, *, borrow: bool = True) -> BatchData:
        runtime, form = work.runtime, self._form
        tier = Tier.DEVICE if self._gpu else Tier.HOST
        sizes = form.sizes(self._counts, self._widths)
        homes = np.zeros_like(sizes)
        buffers = []
        for strip, values in (
            self._whole.items() if borrow and tier is runtime.memory.compute_tier else ()
        ):
            alignment = min(int(self._widths[strip]), 16)
            if values.size and arrays.address_of(values) % alignment == 0:
                buffers.append(ownership.borrow(runtime, values))
                homes[strip] = len(buffers)
        offsets, nbytes = form.pack(self._counts, self._widths * (homes == 0))
        offsets[homes > 0] = 0
        block = work.allocate(int(nbytes), tier)
        packed = arrays.view(block.address, block.nbytes, None, self._gpu)
        strips = []
        for strip in np.flatnonzero(sizes * (homes == 0)).tolist():
            strips.append(packed[offsets[strip] : offsets[strip] + sizes[strip]])
            if strip in self._whole:
                strips[-1][:] = self._whole[strip].reshape(-1).view(np.uint8)
            else:
                self._fills[strip](strips[-1])
        inner = tuple(
            intern_dictionary(runtime, p.build(work, borrow=False)) for p in self._dictionaries
        )
        digest = b"" if borrow else self._digest(strips, inner)
        own = work.make_spillable(block, tier)
        return BatchData(self._counts, self._widths, (own, *buffers), homes, offsets, inner, digest)

    def _digest(self, strips: list[Array], inner: tuple[BatchData, ...]) -> bytes:
        if self._gpu:
            return os.urandom(16)  # not worth a trip to the host: it is then merely never shared
        digest = xxh3_128()
        form = self._form
        for part in (self._counts, self._widths, form.levels, form.child_levels, *strips):
            digest.update(part.data)
        digest.update(b"".join(dictionary.digest for dictionary in inner))
        return digest.digest()

    def _take(self, node: LayoutNode, array: CArray, rows: ItemSelection) -> None:
        """``rows`` count from the array's offset, and ``held`` from the start of its buffers."""
        self._counts[node.level] = rows.count
        held = rows.shifted(array.offset)
        valid = None
        if node.mask >= 0:
            if rows.count and array.null_count and array.buffers[0]:
                valid = self._bits(array, 0, held)
            if valid is None or valid.all():
                valid, self._widths[node.mask] = None, 0
            else:
                self._whole[node.mask] = valid
        children = [array.children[i].contents for i in range(array.n_children)]
        match node.arrow_layout:
            case ArrowLayout.BOOLEAN:
                self._whole[node.data] = self._bits(array, 1, held)
            case ArrowLayout.FIXED:
                self._values(node.data, array, 1, held)
            case ArrowLayout.DICTIONARY:
                self._dictionary(node, array, held, valid)
            case ArrowLayout.BYTES:
                self._bytes(node, array, 2, self._offsets(node, array, held))
            case ArrowLayout.FIXED_BYTES:
                self._bytes(node, array, 1, self._even_runs(node, held, node.type.byte_width))
            case ArrowLayout.BYTES_VIEW:
                self._views(node, array, held, valid)
            case ArrowLayout.LIST:
                self._take(node.children[0], children[0], self._offsets(node, array, held))
            case ArrowLayout.FIXED_LIST:
                inner = self._even_runs(node, held, node.type.list_size)
                self._take(node.children[0], children[0], inner)
            case ArrowLayout.LIST_VIEW:
                starts, sizes = (held.of(self._all(array, i, node.offset_dtype)) for i in (1, 2))
                inner = self._runs(node, starts, sizes if valid is None else sizes * valid)
                self._take(node.children[0], children[0], inner)
            case ArrowLayout.STRUCT | ArrowLayout.SPARSE_UNION:
                if node.data >= 0:
                    self._values(node.data, array, 0, held)
                for child, values in zip(node.children, children, strict=True):
                    self._take(child, values, held)
            case ArrowLayout.DENSE_UNION:
                self._values(node.data, array, 0, held)
                codes = held.of(self._all(array, 0, np.int8))
                starts = held.of(self._all(array, 1, np.int32))
                for code, slot, values in zip(
                    node.type.type_codes, node.children, children, strict=True
                ):
                    self._take(slot.children[0], values, self._runs(slot, starts, codes == code))
            case ArrowLayout.RUN_ENDS:
                ends = self._all(children[0], 1, f"i{node.type.run_end_type.byte_width}")
                ends = ends[children[0].offset :].astype(np.int64)
                runs = self._xp.searchsorted(ends, held.index(self._xp), side="right")
                self._take(node.children[0], children[1], ItemSelection.at(runs))

    def _all(self, array: CArray, buffer: int, dtype: Any, extra: int = 0) -> Array:
        return self._source.values(array, buffer, dtype, array.offset + array.length + extra)

    def _bits(self, array: CArray, buffer: int, held: ItemSelection) -> Array:
        if not held.count:
            return self._xp.zeros(0, np.uint8)
        bits = self._source.values(array, buffer, np.uint8, (array.offset + array.length + 7) // 8)
        if held.listed:
            index = held.index(self._xp)
            return ((bits[index >> 3] >> (index & 7)) & 1).astype(np.uint8)
        run = bits[held.start // 8 : (held.start + held.count + 7) // 8]
        return self._xp.unpackbits(run, bitorder="little")[held.start % 8 :][: held.count]

    def _values(
        self, strip: int, array: CArray, buffer: int, held: ItemSelection, end: int = 0
    ) -> None:
        width = int(self._widths[strip])
        end = end or array.offset + array.length
        values = self._source.values(array, buffer, np.uint8, end * width).reshape(-1, width)
        if held.listed:
            copy = self._xp.copyto
            self._fills[strip] = lambda out: copy(out, held.of(values).reshape(-1))
        else:
            self._whole[strip] = held.of(values)

    def _bytes(self, node: LayoutNode, array: CArray, buffer: int, inner: ItemSelection) -> None:
        if node.arrow_layout is ArrowLayout.FIXED_BYTES:
            end = (array.offset + array.length) * node.type.byte_width
        else:
            end = int(self._all(array, 1, node.offset_dtype, 1)[-1]) if inner.count else 0
        self._counts[node.children[0].level] = inner.count
        if inner.count:
            self._values(node.children[0].data, array, buffer, inner, end)

    def _views(
        self, node: LayoutNode, array: CArray, held: ItemSelection, valid: Array | None
    ) -> None:
        count = 4 * (array.offset + array.length)
        entries = held.of(self._source.values(array, 1, np.int32, count).reshape(-1, 4))
        lengths = entries[:, 0] if valid is None else entries[:, 0] * valid
        offsets = self._sums(node, lengths)
        stores = [array.buffers[i] or 0 for i in range(2, array.n_buffers - 1)]
        self._counts[node.children[0].level] = int(offsets[-1])
        known = (self._gpu, entries, self._xp.asarray(stores, np.int64), offsets)
        self._fills[node.children[0].data] = partial(string_views.flatten, *known)

    def _dictionary(
        self, node: LayoutNode, array: CArray, held: ItemSelection, valid: Array | None
    ) -> None:
        def plan(entries: ItemSelection) -> _ImportPlan:
            values = self._form.dictionaries[node.dictionary]
            source = replace(self._source, array=array.dictionary.contents)
            return _ImportPlan(values, [source], entries, self._limit)

        self._values(node.data, array, 1, held)
        dictionary = plan(ItemSelection(0, array.dictionary.contents.length))
        if dictionary.nbytes > self._limit // 2 and not node.type.ordered:
            # Too large to go with every batch, so keep only the entries in use.
            codes = held.of(self._all(array, 1, f"u{self._widths[node.data]}"))
            used = self._xp.unique(codes if valid is None else codes[valid.view(bool)])
            self._whole[node.data] = self._xp.searchsorted(used, codes).astype(codes.dtype)
            dictionary = plan(ItemSelection.at(used.astype(np.int64)))
            self.nbytes += dictionary.nbytes
        self._dictionaries.append(dictionary)

    # Each of these makes a node's offsets, and gives the elements that they point to.

    def _offsets(self, node: LayoutNode, array: CArray, held: ItemSelection) -> ItemSelection:
        if not held.count:
            return self._even_runs(node, ItemSelection(0, 0), 0)
        offsets = self._all(array, 1, node.offset_dtype, 1)
        if held.listed:
            starts = held.of(offsets)
            return self._runs(node, starts, held.shifted(1).of(offsets) - starts)
        offsets = replace(held, count=held.count + 1).of(offsets)
        first = int(offsets[0])
        if first == 0 and node.offset_dtype is np.int64:
            self._whole[node.data] = offsets
        else:
            subtract = self._xp.subtract
            self._fills[node.data] = lambda out: subtract(offsets, first, out.view(np.int64))
        return ItemSelection(first, int(offsets[-1]) - first)

    def _even_runs(self, node: LayoutNode, held: ItemSelection, size: int) -> ItemSelection:
        offsets = self._whole[node.data] = self._xp.arange(held.count + 1) * size
        if held.listed:
            return ItemSelection.runs(self._xp, held.index(self._xp) * size, offsets)
        return ItemSelection(held.start * size, held.count * size)

    def _runs(self, node: LayoutNode, starts: Array, lengths: Array) -> ItemSelection:
        return ItemSelection.runs(self._xp, starts, self._sums(node, lengths))

    def _sums(self, node: LayoutNode, lengths: Array) -> Array:
        offsets = self._whole[node.data] = self._xp.zeros(len(lengths) + 1, np.int64)
        offsets[1:] = lengths
        self._xp.cumsum(offsets, out=offsets)
        return offsets
