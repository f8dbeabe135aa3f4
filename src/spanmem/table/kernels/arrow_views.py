"""A CPU rank's vectors as Arrow's arrays and back, for Arrow's compute functions."""

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.runtime.work import Work
from spanmem.table.flat_column import BOOL, BufferOffset, FlatColumn, address, kind_and_width


def to_arrow(work: Work, vector: FlatColumn) -> pa.Array:
    """With no copy of the values, so it is valid only during ``work``. Text is large binary."""

    def view(span: BufferOffset, nbytes: int) -> pa.Buffer:
        return pa.py_buffer(arrays.view(address(work, span), nbytes))

    def bits(flags: FlatColumn) -> pa.Buffer:
        return pa.py_buffer(np.packbits(flags.on_host(work, np.uint8), bitorder="little"))

    type, rows, valid = vector.type, vector.rows, vector.validity()
    if vector.text:
        type = pa.large_binary()
        buffers = [view(vector.data, 8 * rows + 8), view(vector.text, vector.text_bytes)]
    else:
        buffers = [
            bits(vector) if type == BOOL else view(vector.data, rows * kind_and_width(type)[1])
        ]
    return pa.Array.from_buffers(type, rows, [valid and bits(valid), *buffers])


def data_of(work: Work, array: pa.Array) -> BufferOffset:
    """The values, of one width, that a compute function has just made."""
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    if array.type == BOOL:
        data = np.unpackbits(data, count=len(array), bitorder="little")
    return work.memory.borrow(data), 0
