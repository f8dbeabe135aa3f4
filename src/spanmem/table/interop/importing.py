"""Imports other libraries' tables and arrays, as a schema and record batches."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.gpu import Gpu
from spanmem.runtime.runtime import Runtime
from spanmem.table.interop import c_data
from spanmem.table.interop.c_data import ArrayExport
from spanmem.table.interop.from_arrow import CArraySource, batches_from_arrow
from spanmem.table.interop.pandas_index import PandasRangeIndex
from spanmem.table.interop.selection import ItemSelection
from spanmem.table.layout import PhysicalLayout, physical_layout_of
from spanmem.table.record_batch import RecordBatch

_Capsules = Iterator[object]
"""Arrow device arrays, each a struct array with a child for each column."""


@dataclass(frozen=True)
class ImportedTable:
    """An ImportedTable is a table on its way in.

    ``batches`` is lazy, so that a large input can pass through a small budget.
    """

    schema: pa.Schema
    layout: PhysicalLayout
    batches: Iterator[RecordBatch]
    index: PandasRangeIndex | None = None
    """A pandas range index that the source states, and that is not among the columns."""


def is_tabular(data: object) -> bool:
    """Say whether `import_table` accepts an object."""
    protocols = ("__arrow_c_stream__", "__arrow_c_array__", "__arrow_c_device_array__")
    return isinstance(data, Mapping) or any(hasattr(data, name) for name in protocols)


def import_table(runtime: Runtime, data: Any, limit: int | None = None) -> ImportedTable:
    """Import a table, in batches of at most ``limit`` bytes; by default `Runtime.batch_bytes`.

    The batches may be views of the caller's memory.
    """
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
        schema_capsule, capsule = _unsliced(data).__arrow_c_device_array__()
        schema, capsules = c_data.schema_in(schema_capsule), iter([capsule])
        root_owns = True
    elif hasattr(data, "__arrow_c_stream__"):
        schema, capsules = _from_pyarrow(pa.RecordBatchReader.from_stream(data))
    else:
        schema, capsules = _from_pyarrow(pa.record_batch(data))
    layout = physical_layout_of(schema.types)
    max_bytes = limit or runtime.batch_bytes
    batches_of = partial(_import_capsule, runtime, layout, max_bytes, root_owns=root_owns)
    return ImportedTable(schema, layout, chain.from_iterable(map(batches_of, capsules)))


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


def _from_pyarrow(data: Any) -> tuple[pa.Schema, _Capsules]:
    if isinstance(data, pa.RecordBatch):
        batches = [data]
    elif isinstance(data, pa.Table):
        batches = data.to_batches()
    else:
        batches = data
    return data.schema, (batch.__arrow_c_device_array__()[1] for batch in batches)


def _from_columns(runtime: Runtime, data: Mapping[str, Any]) -> tuple[pa.Schema, _Capsules]:
    """Export a dict of arrays: on the rank's GPU if any array is on one, and else by pyarrow."""
    runtime.activate()
    columns = dict(data)
    on_device = []
    for name, values in data.items():
        if arrays.is_array(values) and not isinstance(values, np.ndarray):
            columns[name] = arrays.as_array(values)
            if arrays.on_device(columns[name]):
                on_device.append(name)
    if runtime.gpu and on_device:
        return _from_device_columns(runtime.gpu, columns)
    for name in on_device:
        columns[name] = columns[name].get()
    return _from_pyarrow(pa.table(columns))


def _from_device_columns(gpu: Gpu, columns: Mapping[str, Any]) -> tuple[pa.Schema, _Capsules]:
    fields = []
    exports: list[ArrayExport] = []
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
        stored = column
        if column.dtype == np.bool_ and len(column):
            stored = gpu.cupy.packbits(column, bitorder="little")
        exports.append(ArrayExport(len(column), null_count=0, buffers=[None, stored]))
    struct = ArrayExport.of_columns(exports[0].length, exports)
    ready = gpu.record(gpu.current_stream())
    return pa.schema(fields), iter([c_data.to_capsule(struct, gpu.ordinal, ready)])


def _import_capsule(
    runtime: Runtime, layout: PhysicalLayout, max_bytes: int, capsule: object, *, root_owns: bool
) -> Iterator[RecordBatch]:
    """Convert one struct array.

    With ``root_owns``, all of it stays alive for as long as any column is in use.
    """
    device_array = c_data.open_capsule(capsule)
    root = device_array.array
    if root.null_count > 0:
        raise ValueError("a struct array with null rows is not a table; flatten it first")
    gpu = _wait_until_readable(runtime, device_array)
    children = [root.children[i].contents for i in range(root.n_children)]
    if root_owns:
        # The capsule releases the root with the GIL held, which pylibcudf's callback needs.
        sources = [CArraySource(child, capsule, gpu) for child in children]
    else:
        owners = map(c_data.OwnedCArray, children)
        sources = [CArraySource(owner.array, owner, gpu) for owner in owners]
    rows = ItemSelection(root.offset, root.length)
    return batches_from_arrow(runtime, layout, sources, rows, max_bytes)


def _wait_until_readable(runtime: Runtime, array: c_data.CDeviceArray) -> Gpu | None:
    """Order our reads after the producer's writes. Return the GPU that the array is on, if any."""
    if array.device_type in c_data.ON_HOST:
        if array.device_type == c_data.PINNED and array.sync_event:
            _wait_on_host(runtime, array.sync_event[0])
        return None
    gpu = runtime.gpu
    if not gpu or array.device_type not in c_data.ON_CUDA or array.device_id != gpu.ordinal:
        here = f"GPU {gpu.ordinal}" if gpu else "the CPU"
        raise ValueError(
            f"the table lies on device {array.device_id} of Arrow device type "
            f"{array.device_type}, but this rank runs on {here}; move it there first"
        )
    if array.sync_event:
        gpu.activate()
        gpu.cupy.cuda.runtime.streamWaitEvent(gpu.current_stream().ptr, array.sync_event[0])
    return gpu


def _wait_on_host(runtime: Runtime, event: int) -> None:
    """Block until the GPU has filled a table in pinned memory."""
    if not runtime.gpu:
        raise ValueError(
            "a GPU may still be writing this table, and a rank on the CPU cannot wait for that; "
            "convert it to a pyarrow table first"
        )
    runtime.gpu.activate()
    runtime.gpu.cupy.cuda.runtime.eventSynchronize(event)
