"""Holds one rank's edges of one type while a graph is built, checked and able to spill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from spanmem.device.arrays import Array
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.storage import validation
from spanmem.runtime.runtime import Runtime
from spanmem.store.kernels.dtypes import DType
from spanmem.store.tensor import DistTensor
from spanmem.table.flat_column import FlatColumn
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch

AttributeMaker = Callable[[GraphTensorOptions], DistTensor]
"""Makes the tensor of an edge attribute. All ranks call it together."""

SOURCE_COLUMN, TARGET_COLUMN, EDGE_ID_COLUMN = range(3)
"""The first columns of `LocalEdges.batches`. The edge ids are inserted later than the others."""


@dataclass
class LocalEdges:
    """The edges of one type that this rank was given."""

    runtime: Runtime
    labels: Sequence[str]
    """What errors call the sources, the targets, and then each of the values."""
    value_dtypes: dict[str, DType]
    """The dtype in which to store the "weights", the "times", or both."""
    batches: list[RecordBatch] = field(default_factory=list)
    """The edges. Their columns are the sources, the targets, and then the values."""
    attribute_makers: dict[str, AttributeMaker] = field(default_factory=dict)
    id_bounds: list[int] = field(default_factory=lambda: [0, 0])
    """One more than the largest source, and than the largest target."""
    renumbered: bool = False
    """If set, the batches have their edge ids already, and their rows are in no order."""
    time_unit: str | None = None
    """What the times count, unless they were given as numbers."""
    _attribute_batches: list[list[RecordBatch]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(batch.rows for batch in self.batches)

    def append(self, chunk: Sequence[Array | FlatColumn]) -> None:
        """Check and copy one edge or more, given as their sources, their targets and their values.

        Ids that are still to be renumbered come as columns, and are not checked.
        """
        sources, targets, *values = chunk
        columns = [self._id_column(SOURCE_COLUMN, sources), self._id_column(TARGET_COLUMN, targets)]
        for role, given, label in zip(self.value_dtypes, values, self.labels[2:], strict=True):
            dtype = self.value_dtypes[role]
            columns.append(self._column(validation.checked_values(role, given, dtype, label)))
        batch = RecordBatch.from_columns(self.runtime, columns[0].rows, columns)
        self.batches.append(compact(batch))

    def _id_column(self, side: int, ids: Array | FlatColumn) -> FlatColumn:
        if isinstance(ids, FlatColumn):
            return ids
        checked, bound = validation.checked_ids(ids, self.labels[side])
        self.id_bounds[side] = max(self.id_bounds[side], bound)
        return self._column(checked)

    def _column(self, values: Array) -> FlatColumn:
        return FlatColumn.from_array(self.runtime, values, pa.from_numpy_dtype(values.dtype))

    def new_attribute_batches(self) -> list[RecordBatch]:
        """Return a list in which to keep an attribute's rows, which `close` empties."""
        self._attribute_batches.append([])
        return self._attribute_batches[-1]

    def close(self) -> None:
        """Free the rows, even if an error's traceback still refers to this."""
        for batches in self.batches, *self._attribute_batches:
            batches.clear()
        self.attribute_makers.clear()


@dataclass(frozen=True)
class TypedEdges:
    """This rank's edges of one type, with the node types at their two ends."""

    source_type: str
    local: LocalEdges
    target_type: str

    @property
    def end_types(self) -> tuple[str, str]:
        return self.source_type, self.target_type
