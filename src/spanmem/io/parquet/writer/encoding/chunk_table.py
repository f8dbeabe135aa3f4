"""Describes a record batch's leaf columns to the kernels, and sizes their scratch space."""

from collections.abc import Sequence

import numpy as np

from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.scratch import allocate_parts
from spanmem.io.parquet.writer.encoding import structs
from spanmem.io.parquet.writer.encoding.leaves import LeafColumn
from spanmem.io.parquet.writer.encoding.structs import OutputChunk, PathStep
from spanmem.runtime.work import Work
from spanmem.table.layout import LIST_LAYOUTS, ArrowLayout, Ints, LayoutNode
from spanmem.table.record_batch import RecordBatch

PAGE_COST = 512 << 10
"""About how many bytes a page's values would take in the plain encoding."""
_MAX_ENTRIES = 1 << 17
_MIN_ITEM_COST = 4
_MAX_ITEMS = (1 << 31) - 2 * structs.TILE_VALUES  # Kernels count tiles in an int32.


class ChunkTable:
    """A ChunkTable plans a column chunk for each leaf of a batch. Making one reads no data.

    A leaf's dictionary may have more than `FEW_ENTRIES` only if the leaf has more items than its
    number in ``dictionary_thresholds``.
    """

    def __init__(
        self, batch: RecordBatch, leaves: Sequence[LeafColumn], dictionary_thresholds: Ints
    ) -> None:
        self.batch = batch
        self.leaves = leaves
        self._paths = [leaf.nodes_in(batch.layout) for leaf in leaves]
        counts, widths, _, _ = batch.as_lists
        self._max_levels = np.array([_max_levels(path, counts) for path in self._paths])
        self._has_masks = np.array([any(widths[n.mask] for n in path) for path in self._paths])
        self._items = np.array([counts[path[-1].level] for path in self._paths])

        kinds = np.array([leaf.kind for leaf in leaves])
        self._item_costs = np.maximum([leaf.size for leaf in leaves], _MIN_ITEM_COST)
        self.page_bytes = int(self._items @ self._item_costs)
        """About the most that the encoded pages take."""
        text_bytes = np.zeros_like(self._items)
        for index in np.flatnonzero(kinds == structs.TEXT).tolist():
            node = self._paths[index][-1]
            if node.arrow_layout is ArrowLayout.DICTIONARY:
                entries = batch.dictionaries[node.dictionary]
                self._item_costs[index] += entries.counts[1] // entries.rows
                self.page_bytes += batch.rows * entries.decoded_row_bytes
            else:
                text_bytes[index] = counts[node.children[0].level]
        self.page_bytes += int(text_bytes.sum())
        self._costs = self._max_levels + self._items * self._item_costs + text_bytes

        limits = np.where(self._items > dictionary_thresholds, _MAX_ENTRIES, structs.FEW_ENTRIES)
        self._max_entries = np.minimum(self._items, limits) * (kinds != structs.BOOLEAN)
        self._scratch_sizes = self._size_scratch()

    def _size_scratch(self) -> dict[str, Ints]:
        """Return the bytes of each chunk's scratch arrays, by their fields of `OutputChunk`."""
        has_lists = np.array([leaf.max_repetition > 0 for leaf in self.leaves])
        return {
            "definitions": self._max_levels * (has_lists | self._has_masks),
            "repetitions": self._max_levels * has_lists,
            "selection": 4 * self._items * self._has_masks,
            "counters": np.full_like(self._items, 16),
            "slots": 8 * self._max_entries,
            "keys": 8 * self._max_entries * (self.batch.runtime.gpu is None),
            "entries": 4 * self._max_entries,
            "codes": 4 * self._items * (self._max_entries > 0),
        }

    @property
    def scratch_bytes(self) -> int:
        return sum(int(sizes.sum()) for sizes in self._scratch_sizes.values())

    def leaf_with_too_many_items(self) -> LeafColumn | None:
        """Return a leaf whose items or levels an int32 cannot count, if there is one."""
        largest = int(self._max_levels.argmax())
        return self.leaves[largest] if self._max_levels[largest] > _MAX_ITEMS else None

    def build(self, work: Work) -> Records:
        """Fetch the batch, allocate the scratch space, and return the table of `OutputChunk`s."""
        steps = work.host_array(sum(map(len, self._paths)), structs.STEP_DTYPE)
        chunks: Records = work.host_array(len(self.leaves), structs.CHUNK_DTYPE)
        scratch = allocate_parts(work, np.stack(list(self._scratch_sizes.values())))
        addresses = self.batch.addresses(work).tolist()

        all_steps: list[PathStep] = []
        all_chunks = []
        for leaf, path in zip(self.leaves, self._paths, strict=True):
            chunk = OutputChunk(
                rows=self.batch.rows,
                steps=steps.ctypes.data + len(all_steps) * steps.itemsize,
                depth=len(path),
                max_definition=leaf.max_definition,
                max_repetition=leaf.max_repetition,
                kind=leaf.kind,
                size=leaf.size,
                **_value_fields(work, self.batch, path[-1], addresses),
            )
            all_chunks.append(chunk)
            all_steps += _path_steps(self.batch, leaf, path, addresses)
        steps[:] = all_steps
        chunks[:] = all_chunks

        chunks["item_cost"] = self._item_costs
        chunks["page_count"] = -(-self._costs // PAGE_COST)
        chunks["page_cost"] = -(-self._costs // chunks["page_count"])
        chunks["max_entries"] = self._max_entries
        for name, scratch_addresses in zip(self._scratch_sizes, scratch, strict=True):
            chunks[name] = scratch_addresses
        return chunks


def _max_levels(path: list[LayoutNode], counts: list[int]) -> int:
    """Return a bound on a leaf's levels: one for each row, and for each element of each list."""
    return sum(counts[level] for level in {node.level for node in path})


def _path_steps(
    batch: RecordBatch, leaf: LeafColumn, path: list[LayoutNode], addresses: list[int]
) -> list[PathStep]:
    steps = []
    definition = repetition = 0
    for node, is_nullable in zip(path, leaf.nullable, strict=True):
        is_list = node.arrow_layout in LIST_LAYOUTS
        step = PathStep(
            mask=addresses[node.mask],
            offsets=addresses[node.data] if is_list else 0,
            offset_width=int(batch.widths[node.data]) if is_list else 0,
            is_nullable=is_nullable,
            definition=definition,
            repetition=repetition,
        )
        steps.append(step)
        definition += is_nullable + is_list
        repetition += is_list
    return steps


def _value_fields(
    work: Work, batch: RecordBatch, node: LayoutNode, addresses: list[int]
) -> dict[str, int]:
    """Return the fields of `OutputChunk` that say where a leaf's values lie."""
    counts, widths, _, _ = batch.as_lists
    values, width = addresses[node.data], widths[node.data]
    if node.arrow_layout is ArrowLayout.DICTIONARY:
        entries = batch.dictionaries[node.dictionary]
        (entry_node,) = entries.layout.columns
        fields = _value_fields(work, entries, entry_node, entries.addresses(work).tolist())
        return fields | {"input_codes": values, "input_code_width": width}
    if not node.children:
        return {"values": values, "width": width, "text_end": values + counts[node.level] * width}
    (text_node,) = node.children
    text = addresses[text_node.data]
    text_end = text + counts[text_node.level]
    return {"values": values, "width": width, "text": text, "text_end": text_end}
