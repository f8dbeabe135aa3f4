"""Widens dictionaries' codes while an operator brings rows together, and narrows them afterwards.

pandas gives a categorical the narrowest codes that will do, so two batches' categories often
outgrow them. The result then comes in batches that each use few enough.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import RowwiseNode
from spanmem.table import types
from spanmem.table.flat_column import INT32, FlatColumn
from spanmem.table.functions import columns, ordered
from spanmem.table.kernels import compute
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.concat import concatenate
from spanmem.table.record_batch import RecordBatch


class CastDictionaryCodes(RowwiseNode):
    """Casts the dictionary columns named in ``wanted`` to types with other codes."""

    def __init__(self, source: PlanNode, wanted: Mapping[str, pa.DataType]) -> None:
        fields = [field.with_type(wanted.get(field.name, field.type)) for field in source.schema]
        names = source.schema.names
        super().__init__(pa.schema(fields, source.schema.metadata), source, {n: n for n in names})
        self.wanted = wanted

    def describe(self) -> str:
        return f"recode {', '.join(self.wanted)}"

    def apply(self, batch: RecordBatch) -> Iterator[RecordBatch]:
        parts = [batch.select([index]) for index in range(len(self.schema))]
        for name, type in self.wanted.items():
            index = self.schema.get_field_index(name)
            parts[index] = _recoded(parts[index], self.inputs[0].schema[index], type)
        yield RecordBatch.from_columns(batch.runtime, batch.rows, parts)


def with_wide_codes(make: Callable[..., PlanNode], *inputs: PlanNode) -> PlanNode:
    """Return the equivalent of ``make(*inputs)`` that works on codes of at least 32 bits."""
    direct = make(*inputs)
    wide = [_with_types(node, list(map(_widened, node.schema.types))) for node in inputs]
    return direct if wide == list(inputs) else _with_types(make(*wide), direct.schema.types)


def _widened(type: pa.DataType) -> pa.DataType:
    narrow = pa.types.is_dictionary(type) and type.bit_width < 32
    return pa.dictionary(INT32, type.value_type, type.ordered) if narrow else type


def _with_types(node: PlanNode, kinds: Sequence[pa.DataType]) -> PlanNode:
    pairs = zip(node.schema, kinds, strict=True)
    wanted = {field.name: type for field, type in pairs if field.type != type}
    return CastDictionaryCodes(node, wanted) if wanted else node


def _recoded(column: RecordBatch, field: pa.Field, type: pa.DataType) -> RecordBatch:
    """Cast one column, dropping its unused entries if the new codes cannot number them all."""
    runtime = column.runtime
    if not pa.types.is_dictionary(type):  # the key of a full join
        pieces = columns.cast(column, field, type)
        return concatenate(
            [RecordBatch.from_columns(runtime, piece.rows, [piece]) for piece in pieces]
        )
    codes = column.codes(0)
    (entries,) = column.dictionaries
    max_entries = types.range_of(type.index_type)[1] + 1
    if entries.rows > max_entries:
        numbers, valid = codes.to_numpy(runtime, np.int32), codes.validity()
        used = np.unique(numbers[valid.to_numpy(runtime, np.bool_)] if valid else numbers)
        if len(used) > max_entries:
            raise TakeTooLarge
        kept = entries.take(FlatColumn.from_array(runtime, used, INT32))
        entries = replace(kept, digest=os.urandom(16))
        renumbered = used.searchsorted(numbers).astype(np.int32)
        codes = FlatColumn.from_array(runtime, renumbered, INT32).with_mask(codes.mask)
    codes = compute.cast(runtime, codes, type.index_type) or codes
    return ordered.from_codes(runtime, type, codes, entries)
