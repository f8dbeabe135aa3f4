"""Wide codes for dictionaries while rows are brought together, and the old ones afterwards.

pandas gives a categorical the narrowest codes that will do, so two chunks' categories often
outgrow them. The result then comes in chunks that each use few enough.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spanmem.query.physical.plan import PlanNode, RowwiseNode, in_schema_order
from spanmem.table import types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import columns, ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch


class CastDictionaryCodes(RowwiseNode):
    def __init__(self, source: PlanNode, wanted: Mapping[str, pa.DataType]) -> None:
        fields = [field.with_type(wanted.get(field.name, field.type)) for field in source.schema]
        names = source.schema.names
        super().__init__(pa.schema(fields, source.schema.metadata), source, {n: n for n in names})
        self.wanted = wanted

    def describe(self) -> str:
        return f"recode {', '.join(self.wanted)}"

    def required_columns(self, names: Sequence[str]) -> list[list[str]]:
        return [in_schema_order(self.schema, names)]

    def with_projected_inputs(self, names: Sequence[str], inputs: Sequence[PlanNode]) -> PlanNode:
        wanted = {name: type for name, type in self.wanted.items() if name in names}
        return CastDictionaryCodes(inputs[0], wanted) if wanted else inputs[0]

    def apply(self, frame: RecordBatch) -> Iterator[RecordBatch]:
        parts = [frame.select([place]) for place in range(len(self.schema))]
        for name, type in self.wanted.items():
            place = self.schema.get_field_index(name)
            parts[place] = _recoded(parts[place], self.inputs[0].schema[place], type)
        yield RecordBatch.from_columns(frame.runtime, frame.rows, parts)


def with_wide_codes(make: Callable[..., PlanNode], *inputs: PlanNode) -> PlanNode:
    """``make(*inputs)``, and with its schema."""
    direct = make(*inputs)
    wide = [_as(step, list(map(_widened, step.schema.types))) for step in inputs]
    return direct if wide == list(inputs) else _as(make(*wide), direct.schema.types)


def _widened(type: pa.DataType) -> pa.DataType:
    narrow = pa.types.is_dictionary(type) and type.bit_width < 32
    return pa.dictionary(INT32, type.value_type, type.ordered) if narrow else type


def _as(step: PlanNode, kinds: Sequence[pa.DataType]) -> PlanNode:
    pairs = zip(step.schema, kinds, strict=True)
    wanted = {field.name: type for field, type in pairs if field.type != type}
    return CastDictionaryCodes(step, wanted) if wanted else step


def _recoded(column: RecordBatch, field: pa.Field, type: pa.DataType) -> RecordBatch:
    runtime = column.runtime
    if not pa.types.is_dictionary(type):  # the key of a full join
        return concatenate(
            [
                RecordBatch.from_columns(runtime, p.rows, [p])
                for p in columns.cast(column, field, type)
            ]
        )
    codes, (entries,) = column.node_column(column.layout.columns[0]), column.batch.dictionaries
    if entries.rows > (most := types.range_of(type.index_type)[1] + 1):
        numbers, valid = codes.to_numpy(runtime, np.int32), codes.validity()
        used = np.unique(numbers[valid.to_numpy(runtime, np.bool_)] if valid else numbers)
        if len(used) > most:
            raise TakeTooLarge
        whole = RecordBatch(runtime, column.layout.dictionaries[0], entries)
        kept = whole.take(FlatColumn.from_array(runtime, used, INT32))
        entries, numbers = replace(kept.batch, digest=os.urandom(16)), used.searchsorted(numbers)
        codes = FlatColumn.from_array(runtime, numbers.astype(np.int32), INT32).with_mask(
            codes.mask
        )
    codes = compute.cast(runtime, codes, type.index_type) or codes
    return ordered.from_codes(runtime, type, codes, entries)
