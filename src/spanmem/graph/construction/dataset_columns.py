"""Checks the columns of a dataset of edges or of nodes, and reads them. Each plan is run once."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import on_all_ranks
from spanmem.device.arrays import Array
from spanmem.graph.construction.chunks import arrays_in_budget, column_as_array, split_into_chunks
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.construction.options import GraphTensorOptions
from spanmem.graph.storage import validation
from spanmem.memory.owner import closed_on_error
from spanmem.query.dataset import Dataset
from spanmem.store.files.formats.features import FeatureColumns
from spanmem.store.kernels.dtypes import FLOAT32, DType
from spanmem.store.tensor import DistTensor
from spanmem.table import types
from spanmem.table.flat_column import FlatColumn
from spanmem.table.functions.columns import has_nulls
from spanmem.table.kernels import compute
from spanmem.table.ops.pack import compact
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column


@dataclass(frozen=True)
class EdgeColumnNames:
    """The names of the columns of a dataset of edges, as the caller gave them."""

    src: Any = "src"
    dst: Any = "dst"
    weights: Any = None
    times: Any = None
    edge_attrs: Any = None


@dataclass(frozen=True)
class GraphInputColumn:
    """A dataset's column of ids, weights or times."""

    name: str
    label: str
    """What errors call the column."""
    type: pa.DataType
    """The `types.plain` type of its values."""

    @classmethod
    def find(cls, ds: Dataset, name: Any, where: str) -> Self:
        """Look a column up by name. ``where`` is what errors call the dataset."""
        if not isinstance(name, str):
            raise TypeError(f"name a column of {where} with a string, not with {name!r:.80}")
        field = ds.schema[find_column(ds.schema, name, where)]
        return cls(name=name, label=f"column {name!r} of {where}", type=types.plain(field.type))

    @classmethod
    def find_ids(cls, ds: Dataset, name: Any, where: str, renumber: bool) -> Self:
        """Look up a column of node ids, which may be text only if they will be renumbered."""
        column = cls.find(ds, name, where)
        is_text = types.is_text(column.type)
        if not (pa.types.is_integer(column.type) or (renumber and is_text)):
            remedy = "; renumber=True takes text too" if is_text else ""
            wanted = "integers or text" if renumber else "integers"
            raise TypeError(f"{column.label} is {column.type}, but node ids are {wanted}{remedy}")
        return column

    def stored_dtype(self, role: str) -> DType:
        """Check that the column can be the "weights" or the "times", and return their dtype."""
        if role == "times":
            wanted = "numbers, dates or timestamps"
            is_also_allowed = pa.types.is_temporal(self.type) and types.is_ordered(self.type)
        else:
            wanted = "numbers"
            is_also_allowed = self.type == pa.bool_()
        if not (types.is_number(self.type) or is_also_allowed):
            raise TypeError(f"{self.label} is {self.type}, but {role} are {wanted}; cast it")
        if role == "weights" and pa.types.is_decimal(self.type):
            return FLOAT32
        return validation.stored_dtype(role, [self._array_dtype], self.label)

    @property
    def _array_dtype(self) -> DType:
        if pa.types.is_temporal(self.type):
            return np.dtype(f"i{self.type.byte_width}")
        return np.dtype("f8" if pa.types.is_decimal(self.type) else self.type.to_pandas_dtype())

    @property
    def time_unit(self) -> str | None:
        """What a temporal column counts, by NumPy's name, so that it compares with an array's."""
        if not pa.types.is_temporal(self.type):
            return None
        if pa.types.is_date(self.type):
            return "datetime64[D]" if pa.types.is_date32(self.type) else "datetime64[ms]"
        kind = "datetime64" if pa.types.is_timestamp(self.type) else "timedelta64"
        return f"{kind}[{self.type.unit}]"

    def read(self, batch: RecordBatch, schema: pa.Schema, type: pa.DataType) -> FlatColumn:
        """Return this column of a batch, cast to ``type``. A null is an error."""
        index = schema.get_field_index(self.name)
        if has_nulls(batch.select([index])):
            raise ValueError(f"{self.label} has a null; filter such rows out, or fill them")
        column = batch.column(index).with_mask(None)
        return compute.cast(batch.runtime, column, type) or column

    def read_array(self, batch: RecordBatch, schema: pa.Schema) -> Array:
        """Return this column of a batch as an array of numbers, on the rank's device."""
        type = pa.float64() if pa.types.is_decimal(self.type) else self.type
        return column_as_array(batch.runtime, self.read(batch, schema, type), self._array_dtype)


@dataclass(frozen=True)
class EdgeDataset:
    """A dataset of edges, whose columns have been found and checked."""

    ds: Dataset
    ends: Sequence[GraphInputColumn]
    """The columns of the sources and of the targets."""
    values: dict[str, GraphInputColumn]
    """The columns of the "weights", the "times", or both."""
    value_dtypes: dict[str, DType]
    attribute_names: Sequence[str]

    @classmethod
    def check(cls, ds: Dataset, names: EdgeColumnNames, renumber: bool, where: str) -> Self:
        """Check the dataset's schema. This reads no rows, and no other rank takes part."""
        ends = [
            GraphInputColumn.find_ids(ds, name, where, renumber) for name in (names.src, names.dst)
        ]
        values = {}
        for role, name in ("weights", names.weights), ("times", names.times):
            if name is not None:
                values[role] = GraphInputColumn.find(ds, name, where)
        attrs = [names.edge_attrs] if isinstance(names.edge_attrs, str) else names.edge_attrs or []
        if not isinstance(attrs, list | tuple):
            raise TypeError(f"edge_attrs must be a list of column names, not {attrs!r:.80}")
        for name in attrs:
            column = GraphInputColumn.find(ds, name, where)
            FeatureColumns.of(ds.schema, column.name, None, where)  # raises unless a tensor fits it
        return cls(
            ds=ds,
            ends=ends,
            values=values,
            value_dtypes={role: column.stored_dtype(role) for role, column in values.items()},
            attribute_names=list(dict.fromkeys(attrs)),
        )

    @property
    def columns(self) -> list[GraphInputColumn]:
        return [*self.ends, *self.values.values()]

    def __str__(self) -> str:
        """Describe what the ranks must agree on."""
        named = zip(["src", "dst", *self.values], self.columns, strict=True)
        roles = ", ".join(f"{role}={column.name!r} ({column.type})" for role, column in named)
        return f"{roles}, edge_attrs={self.attribute_names}"

    def read(self, id_types: Sequence[pa.DataType] | None) -> LocalEdges:
        """Run the dataset, and return this rank's edges. All ranks call this together.

        Ids that will be renumbered are only cast to ``id_types``, the sources' and the targets'.
        """
        names = [*(column.name for column in self.columns), *self.attribute_names]
        ds = self.ds.select(list(dict.fromkeys(names)))
        schema = ds.schema
        labels = [column.label for column in self.columns]
        edges = LocalEdges(ds.ctx.runtime, labels, self.value_dtypes)
        if "times" in self.values:
            edges.time_unit = self.values["times"].time_unit
        attributes = {name: edges.new_attribute_batches() for name in self.attribute_names}
        for name, batches in attributes.items():
            edges.attribute_makers[name] = partial(_attribute_tensor, schema.field(name), batches)

        def add(chunk: RecordBatch) -> None:
            if id_types:
                typed_ends = zip(self.ends, id_types, strict=True)
                ids = [column.read(chunk, schema, type) for column, type in typed_ends]
            else:
                ids = [column.read_array(chunk, schema) for column in self.ends]
            edges.append([*ids, *(each.read_array(chunk, schema) for each in self.values.values())])
            for name, batches in attributes.items():
                batches.append(compact(chunk.select([schema.get_field_index(name)])))

        with closed_on_error(edges):
            _for_each_chunk(ds, add)
        return edges


@dataclass(frozen=True)
class NodeDataset:
    """A dataset that lists the nodes of one type, and its column of ids."""

    ds: Dataset
    ids: GraphInputColumn

    def read_into(self, batches: list[RecordBatch], id_type: pa.DataType) -> None:
        """Run the dataset, and append this rank's ids to a list. All ranks call this together."""
        ds = self.ds.select(self.ids.name)

        def add(chunk: RecordBatch) -> None:
            ids = self.ids.read(chunk, ds.schema, id_type)
            batches.append(RecordBatch.from_columns(chunk.runtime, chunk.rows, [ids]))

        _for_each_chunk(ds, add)


def _for_each_chunk(ds: Dataset, consume: Callable[[RecordBatch], None]) -> None:
    """Run a dataset, and pass this rank's rows on in chunks. If one rank raises, all do."""
    # The iterator is popped from a list, so that an error's traceback does not keep it running.
    running = [ds.iter_batches()]

    def record_batches() -> Generator[RecordBatch]:
        for table in running.pop():
            with table:
                yield from table.record_batches()

    def read() -> None:
        with closing(record_batches()) as batches, arrays_in_budget(ds.ctx):
            for chunk in split_into_chunks(batches):
                consume(chunk)

    on_all_ranks(ds.ctx, read)


def _attribute_tensor(
    field: pa.Field, batches: list[RecordBatch], options: GraphTensorOptions
) -> DistTensor:
    """Make a tensor of all ranks' rows of an attribute, and empty the list."""
    with Dataset.from_record_batches(options.ctx, pa.schema([field]), batches) as ds:
        batches.clear()
        return DistTensor.from_dataset(
            ds, field.name, layout=options.layout, location=options.location, ctx=options.ctx
        )
