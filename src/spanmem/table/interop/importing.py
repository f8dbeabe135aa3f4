"""Other libraries' tables and arrays as a schema and batches."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.runtime.runtime import Runtime
from spanmem.table.batch_data import BatchData
from spanmem.table.interop import c_data
from spanmem.table.interop.from_arrow import CArraySource, batches_from_arrow
from spanmem.table.interop.pandas_index import PandasRangeIndex
from spanmem.table.interop.selection import ItemSelection
from spanmem.table.layout import PhysicalLayout, physical_layout_of


@dataclass(frozen=True)
class ImportedTable:
    """``batches`` is lazy, so that a large input can pass through a small budget."""

    schema: pa.Schema
    layout: PhysicalLayout
    batches: Iterator[BatchData]
    index: PandasRangeIndex | None = None
    """A pandas range index that the source states, and that is not among the columns."""


def is_tabular(data: object) -> bool:
    protocols = ("__arrow_c_stream__", "__arrow_c_array__", "__arrow_c_device_array__")
    return isinstance(data, Mapping) or any(hasattr(data, name) for name in protocols)


def import_table(runtime: Runtime, data: Any, limit: int | None = None) -> ImportedTable:
    """``limit`` is the most bytes in a batch; by default the manager's."""
    if not is_tabular(data):
        raise TypeError(
            f"cannot make a table of a {type(data).__name__}; give a pyarrow, pandas, Polars, "
            "DuckDB or cuDF table, or a dict of arrays"
        )
    root_owns = False
    if isinstance(data, Mapping):
        schema, capsules = _from_columns(runtime, data)
    elif isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        schema, capsules = _from_pyarrow(data)
    elif hasattr(data, "__arrow_c_device_array__"):
        described, capsule = _unsliced(data).__arrow_c_device_array__()
        schema, capsules = c_data.schema_in(described), iter([capsule])
        root_owns = True
    elif hasattr(data, "__arrow_c_stream__"):
        schema, capsules = _from_pyarrow(pa.RecordBatchReader.from_stream(data))
    else:
        schema, capsules = _from_pyarrow(pa.record_batch(data))
    form = physical_layout_of(schema.types)
    batches_of = partial(_open, runtime, form, limit or runtime.batch_bytes, root_owns=root_owns)
    return ImportedTable(schema, form, chain.from_iterable(map(batches_of, capsules)))


def _unsliced(data: Any) -> Any:
    """Copy a slice of a pylibcudf table.

    libcudf exports a slice to the device interface without its offset, so that nulls, text and
    lists would come from the wrong rows.
    """

    def is_slice(column: Any) -> bool:
        return bool(column.offset()) or any(map(is_slice, column.children()))

    pylibcudf = sys.modules.get("pylibcudf")
    if pylibcudf and isinstance(data, pylibcudf.Table) and any(map(is_slice, data.columns())):
        return data.copy()
    return data


def _from_pyarrow(data: Any) -> tuple[pa.Schema, Iterator[object]]:
    records = [data] if isinstance(data, pa.RecordBatch) else data
    records = data.to_batches() if isinstance(data, pa.Table) else records
    return data.schema, (record.__arrow_c_device_array__()[1] for record in records)


def _from_columns(runtime: Runtime, data: Mapping[str, Any]) -> tuple[pa.Schema, Iterator[object]]:
    runtime.activate()
    foreign = [k for k, v in data.items() if arrays.is_array(v) and not isinstance(v, np.ndarray)]
    columns = {**data, **{name: arrays.as_array(data[name]) for name in foreign}}
    there = [name for name in foreign if arrays.on_device(columns[name])]
    if not (runtime.gpu and there):
        return _from_pyarrow(pa.table(columns | {name: columns[name].get() for name in there}))
    gpu, fields, exports = runtime.gpu, [], list[c_data.ArrayExport]()
    for name, values in columns.items():
        column = gpu.cupy.asarray(arrays.as_array(values) if arrays.is_array(values) else values)
        if column.ndim != 1 or column.dtype.kind not in "biuf":
            raise TypeError(
                f"column {name!r} has shape {column.shape} and dtype {column.dtype}; "
                "beside GPU arrays, each column must be a flat array of numbers or booleans"
            )
        if exports and len(column) != exports[0].length:
            raise ValueError(
                f"column {name!r} has {len(column):,} rows, but the first has {exports[0].length:,}"
            )
        fields.append((name, pa.from_numpy_dtype(column.dtype)))
        packs = column.dtype == np.bool_ and len(column)
        stored = gpu.cupy.packbits(column, bitorder="little") if packs else column
        exports.append(c_data.ArrayExport(len(column), 0, [None, stored]))
    record = c_data.ArrayExport(exports[0].length, 0, [None], tuple(exports))
    ready = gpu.record(gpu.current_stream())
    return pa.schema(fields), iter([c_data.to_capsule(record, gpu.ordinal, ready)])


def _open(
    runtime: Runtime, form: PhysicalLayout, limit: int, capsule: object, *, root_owns: bool
) -> Iterator[BatchData]:
    """With ``root_owns``, the whole array stays alive for as long as any column is in use."""
    struct, gpu = c_data.open_capsule(capsule), None
    if struct.array.null_count > 0:
        raise ValueError("a struct array with null rows is not a table; flatten it first")
    if struct.device_type not in c_data.ON_HOST:
        gpu = runtime.gpu
        if not gpu or struct.device_type not in c_data.ON_CUDA or struct.device_id != gpu.ordinal:
            here = f"GPU {gpu.ordinal}" if gpu else "the CPU"
            raise ValueError(
                f"the table lies on device {struct.device_id} of Arrow device type "
                f"{struct.device_type}, but this rank runs on {here}; move it there first"
            )
        if struct.sync_event:
            gpu.activate()
            gpu.cupy.cuda.runtime.streamWaitEvent(gpu.current_stream().ptr, struct.sync_event[0])
    elif struct.device_type == c_data.PINNED and struct.sync_event:
        _wait_on_host(runtime, struct.sync_event[0])
    record = struct.array
    children = [record.children[i].contents for i in range(record.n_children)]
    if root_owns:
        # The capsule releases the root with the GIL held, which pylibcudf's callback needs.
        sources = [CArraySource(child, capsule, gpu) for child in children]
    else:
        sources = [
            CArraySource(column.array, column, gpu) for column in map(c_data.OwnedCArray, children)
        ]
    return batches_from_arrow(
        runtime, form, sources, ItemSelection(record.offset, record.length), limit
    )


def _wait_on_host(runtime: Runtime, event: int) -> None:
    """Block until the GPU has filled a table in pinned memory."""
    if not runtime.gpu:
        raise ValueError(
            "a GPU may still be writing this table, and a rank on the CPU cannot wait for that; "
            "convert it to a pyarrow table first"
        )
    runtime.gpu.activate()
    runtime.gpu.cupy.cuda.runtime.eventSynchronize(event)
