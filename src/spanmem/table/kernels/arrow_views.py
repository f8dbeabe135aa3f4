"""Views a CPU rank's flat columns as Arrow's arrays and back, for Arrow's compute functions."""

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.runtime.work import Work
from spanmem.table.flat_column import BOOL, BufferOffset, FlatColumn, address, width_of


def to_arrow(work: Work, column: FlatColumn) -> pa.Array:
    """View a column as an array that is valid only during ``work``. Text becomes binary."""

    def view(location: BufferOffset, nbytes: int) -> pa.Buffer:
        return pa.py_buffer(arrays.view(address(work, location), nbytes))

    def pack_bits(flags: FlatColumn) -> pa.Buffer:
        return pa.py_buffer(np.packbits(flags.on_host(work, np.uint8), bitorder="little"))

    type, rows = column.type, column.rows
    if column.text:
        type = pa.binary() if column.offset_width == 4 else pa.large_binary()
        offsets = view(column.data, column.offset_width * (rows + 1))
        buffers = [offsets, view(column.text, column.text_bytes)]
    elif type == BOOL:
        buffers = [pack_bits(column)]
    else:
        buffers = [view(column.data, rows * width_of(type))]
    valid = column.validity()
    return pa.Array.from_buffers(type, rows, [pack_bits(valid) if valid else None, *buffers])


def data_of(work: Work, array: pa.Array) -> BufferOffset:
    """Take over the fixed-width values that a compute function has just made."""
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    if array.type == BOOL:
        data = np.unpackbits(data, count=len(array), bitorder="little")
    return work.memory.borrow(data), 0
