"""Views a record batch's numbers, and lists of them, as arrays where they lie."""

from collections.abc import Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.runtime import buffer_access
from spanmem.runtime.work import Work
from spanmem.store.files.types import Shape
from spanmem.table.layout import LayoutNode
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table


def column_label(name: str, where: str) -> str:
    """Return what messages call a column."""
    return f"column {name!r} of {where}"


@dataclass(frozen=True)
class ColumnArrays:
    """A batch whose columns are read by name, as NumPy arrays or on a GPU as CuPy's.

    An array pins the batch's memory until it is collected, and must not be written to. ``where``
    names the files or the dataset, for messages.
    """

    batch: RecordBatch
    schema: pa.Schema
    where: str

    def __len__(self) -> int:
        return self.batch.rows

    @property
    def namespace(self) -> Any:
        """The library of the arrays."""
        return arrays.namespace(self.batch.runtime.gpu)

    def arrays_in_budget(self) -> ExitStack:
        """Return a context in which CuPy uses the rank's device, and allocates from its budget."""
        self.batch.runtime.activate()
        return Work(self.batch.runtime).arrays_in_budget()

    def label(self, name: str) -> str:
        return column_label(name, self.where)

    def slice(self, start: int, stop: int) -> "ColumnArrays":
        return replace(self, batch=self.batch.slice(start, stop - start))

    def values(self, name: str, lengths: Shape = ()) -> Array:
        """Return a column's numbers in one dimension. Raise if it has a null at any depth.

        A column of lists must have these ``lengths``, from the outermost list inwards.
        """
        node, label = self._node(name), self.label(name)
        with self.arrays_in_budget():
            for length in lengths if node.children else ():
                self._refuse_nulls(node, label)
                self._check_lengths(node, length, label)
                (node,) = node.children
            self._refuse_nulls(node, label)
        return self._view(node.data, node.type.to_pandas_dtype())

    def first_lengths(self, name: str) -> Shape:
        """Return the length of a column's first list at each depth."""
        node = self._node(name)
        lengths: list[int] = []
        with self.arrays_in_budget():
            while node.children:
                self._refuse_nulls(node, self.label(name))
                offsets = self._offsets(node)
                if len(offsets) > 1 and all(lengths):
                    lengths.append(int(offsets[1]))
                else:
                    lengths.append(getattr(node.type, "list_size", 0))
                (node,) = node.children
        return tuple(lengths)

    def _node(self, name: str) -> LayoutNode:
        index: int = self.schema.get_field_index(name)
        return self.batch.layout.columns[index]

    def _refuse_nulls(self, node: LayoutNode, label: str) -> None:
        if self.batch.mask_of(node) and arrays.any_true(self._view(node.mask, np.uint8) == 0):
            raise ValueError(f"{label} has a null; fill the nulls, or filter out their rows")

    def _check_lengths(self, lists: LayoutNode, length: int, label: str) -> None:
        offsets = self._offsets(lists)
        lengths = offsets[1:] - offsets[:-1]
        is_wrong = lengths != length
        if arrays.any_true(is_wrong):
            raise ValueError(
                f"{label} has a list of {length:,} values and one of "
                f"{int(lengths[is_wrong.argmax()]):,}; all must be of one length"
            )

    def _offsets(self, lists: LayoutNode) -> Array:
        return self._view(lists.data, f"i{self.batch.widths[lists.data]}")

    def _view(self, column_buffer: int, dtype: Any) -> Array:
        batch = self.batch
        layout = batch.layout
        count = batch.counts[layout.levels[column_buffer]] + layout.is_offsets[column_buffer]
        if not count:
            return self.namespace.empty(0, dtype)
        buffer, start = batch.location(column_buffer)
        stop = start + int(count * batch.widths[column_buffer])
        return buffer_access.borrow_view(batch.runtime, buffer)[start:stop].view(dtype)


def column_arrays_of(tables: Iterable[Table], where: str) -> Generator[ColumnArrays]:
    """Yield the batches that have rows, and close each table after its last."""
    for table in tables:
        with table:
            for batch in table.record_batches():
                if batch.rows:
                    yield ColumnArrays(batch, table.schema, where)
