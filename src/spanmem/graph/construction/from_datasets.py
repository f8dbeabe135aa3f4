"""Shares of edges, and lists of nodes, from datasets. Each plan is run once."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.collectives.consistency import on_all_ranks
from spanmem.device.arrays import Array
from spanmem.graph.construction.chunks import in_budget, in_pieces, values_of
from spanmem.graph.construction.local_edges import LocalEdges
from spanmem.graph.storage import validation
from spanmem.memory.owner import closed_on_error
from spanmem.query.dataset import Dataset
from spanmem.store.files.formats.arrow import FeatureColumns
from spanmem.store.kernels.dtypes import FLOAT32, DType
from spanmem.store.tensor import DistTensor
from spanmem.table import types
from spanmem.table.flat_column import FlatColumn
from spanmem.table.functions.columns import has_nulls
from spanmem.table.kernels import compute
from spanmem.table.record_batch import RecordBatch
from spanmem.table.schemas import find_column


@dataclass(frozen=True)
class EdgeColumnNames:
    """The columns of a dataset of edges, as the caller gave them."""

    src: Any = "src"
    dst: Any = "dst"
    weights: Any = None
    times: Any = None
    edge_attrs: Any = None


@dataclass(frozen=True)
class GraphInputColumn:
    """A column that has been found. ``label`` names it in errors, and ``type`` is plain."""

    name: str
    label: str
    type: pa.DataType

    @classmethod
    def of(cls, ds: Dataset, name: Any, where: str) -> "GraphInputColumn":
        if not isinstance(name, str):
            raise TypeError(f"name a column of {where} with a string, not with {name!r:.80}")
        type = ds.schema[find_column(ds.schema, name, where)].type
        return cls(name, f"column {name!r} of {where}", types.plain(type))

    def as_ids(self, renumber: bool) -> "GraphInputColumn":
        if not (pa.types.is_integer(self.type) or (renumber and types.is_text(self.type))):
            remedy = "; renumber=True takes text too" if types.is_text(self.type) else ""
            wanted = "integers or text" if renumber else "integers"
            raise TypeError(f"{self.label} is {self.type}, but node ids are {wanted}{remedy}")
        return self

    def kept_as(self, role: str) -> DType:
        kind = self.type
        is_time = pa.types.is_temporal(kind) and types.is_ordered(kind)
        if not (types.is_number(kind) or (is_time if role == "times" else kind == pa.bool_())):
            wanted = "numbers, dates or timestamps" if role == "times" else "numbers"
            raise TypeError(f"{self.label} is {kind}, but {role} are {wanted}; cast it")
        if role == "weights" and pa.types.is_decimal(kind):
            return FLOAT32
        return validation.kept_type(role, [self.dtype], self.label)

    @property
    def dtype(self) -> DType:
        if pa.types.is_temporal(self.type):
            return np.dtype(f"i{self.type.byte_width}")
        return np.dtype("f8" if pa.types.is_decimal(self.type) else self.type.to_pandas_dtype())

    def vector(self, frame: RecordBatch, schema: pa.Schema, type: pa.DataType) -> FlatColumn:
        place = schema.get_field_index(self.name)
        if has_nulls(frame.select([place])):
            raise ValueError(f"{self.label} has a null; filter such rows out, or fill them")
        vector = frame.column(place).with_mask(None)
        return compute.cast(frame.runtime, vector, type) or vector

    def array(self, frame: RecordBatch, schema: pa.Schema) -> Array:
        type = pa.float64() if pa.types.is_decimal(self.type) else self.type
        return values_of(frame.runtime, self.vector(frame, schema, type), self.dtype)


@dataclass(frozen=True)
class EdgeDataset:
    """A dataset of edges, whose columns have been checked."""

    ds: Dataset
    ends: Sequence[GraphInputColumn]
    columns: dict[str, tuple[GraphInputColumn, DType]]
    attrs: Sequence[str]

    @classmethod
    def of(cls, ds: Dataset, names: EdgeColumnNames, renumber: bool, where: str) -> "EdgeDataset":
        ends = [
            GraphInputColumn.of(ds, name, where).as_ids(renumber) for name in (names.src, names.dst)
        ]
        named, attrs = {"weights": names.weights, "times": names.times}, names.edge_attrs
        fields = {
            k: GraphInputColumn.of(ds, name, where) for k, name in named.items() if name is not None
        }
        attrs = [attrs] if isinstance(attrs, str) else attrs or []
        if not isinstance(attrs, list | tuple):
            raise TypeError(f"edge_attrs must be a list of column names, not {attrs!r:.80}")
        for name in attrs:
            FeatureColumns.of(ds.schema, GraphInputColumn.of(ds, name, where).name, None, where)
        columns = {role: (field, field.kept_as(role)) for role, field in fields.items()}
        return cls(ds, ends, columns, list(dict.fromkeys(attrs)))

    @property
    def fields(self) -> list[GraphInputColumn]:
        return [*self.ends, *(field for field, _ in self.columns.values())]

    def __str__(self) -> str:
        """What the ranks must agree on."""
        named = zip(["src", "dst", *self.columns], self.fields, strict=True)
        roles = ", ".join(f"{role}={field.name!r} ({field.type})" for role, field in named)
        return f"{roles}, edge_attrs={self.attrs}"

    def share(self, id_types: Sequence[pa.DataType] | None) -> LocalEdges:
        """All ranks call this together. With ``id_types``, the ids are only cast to those."""
        ctx, fields = self.ds.ctx, self.fields
        ds = self.ds.select(list(dict.fromkeys([*(field.name for field in fields), *self.attrs])))
        columns = {role: dtype for role, (_, dtype) in self.columns.items()}
        share, schema = (
            LocalEdges(ctx.runtime, [field.label for field in fields], columns),
            ds.schema,
        )
        if "times" in columns and pa.types.is_temporal(type := fields[-1].type):
            share.time_unit = _time_unit(type)
        attrs = {name: share.spillable() for name in self.attrs}

        def add(frame: RecordBatch) -> None:
            keys = [
                f.vector(frame, schema, t) for f, t in zip(fields, id_types or (), strict=False)
            ]
            share.add([*keys, *(field.array(frame, schema) for field in fields[len(keys) :])])
            for name, kept in attrs.items():
                kept.append(frame.select([schema.get_field_index(name)]).compact())

        for name, kept in attrs.items():
            share.attrs[name] = partial(_attribute, schema.field(name), kept)
        with closed_on_error(share):
            _for_each_piece(ds, add)
        return share


def read_nodes(
    ds: Dataset, field: GraphInputColumn, type: pa.DataType, kept: list[RecordBatch]
) -> None:
    """All ranks call this together. Adds frames of ids of that ``type``."""
    ds = ds.select(field.name)

    def add(frame: RecordBatch) -> None:
        kept.append(
            RecordBatch.from_columns(
                frame.runtime, frame.rows, [field.vector(frame, ds.schema, type)]
            )
        )

    _for_each_piece(ds, add)


def _for_each_piece(ds: Dataset, take: Callable[[RecordBatch], None]) -> None:
    def frames() -> Generator[RecordBatch]:
        for table in tables.pop():
            with table:
                yield from table.record_batches()

    def read() -> None:
        with closing(frames()) as each, in_budget(ds.ctx):
            for piece in in_pieces(each):
                take(piece)

    tables = [ds.iter_batches()]  # in a list, so that an error's traceback does not keep it going
    on_all_ranks(ds.ctx, read)


def _attribute(field: pa.Field, frames: list[RecordBatch], options: dict[str, Any]) -> DistTensor:
    with Dataset.from_record_batches(options["ctx"], pa.schema([field]), frames) as ds:
        frames.clear()
        return DistTensor.from_dataset(ds, field.name, **options)


def _time_unit(type: pa.DataType) -> str:
    """Name what a temporal type counts as NumPy would, so that it compares with an array's."""
    if pa.types.is_date(type):
        return "datetime64[D]" if pa.types.is_date32(type) else "datetime64[ms]"
    return f"{'datetime64' if pa.types.is_timestamp(type) else 'timedelta64'}[{type.unit}]"
