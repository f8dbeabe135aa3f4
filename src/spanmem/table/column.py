"""One column of a table."""

from functools import partial
from typing import NoReturn

import numpy as np
import pyarrow as pa

from spanmem.device import arrays
from spanmem.device.arrays import Array
from spanmem.memory import access
from spanmem.memory.manager import Manager
from spanmem.memory.reservation import refuse_pickling
from spanmem.table import cdata
from spanmem.table.batch import Batch
from spanmem.table.concat import concat_batches
from spanmem.table.form import Form
from spanmem.table.restore import restore


class Column:
    """What ``table[name]`` gives. It shares the table's memory."""

    def __init__(self, memory: Manager, field: pa.Field, batches: list[Batch]) -> None:
        self._memory, self._field, self._batches = memory, field, batches
        self._form = Form([field.type])

    @property
    def type(self) -> pa.DataType:
        return self._field.type

    def __len__(self) -> int:
        return sum(batch.rows for batch in self._batches)

    def __sizeof__(self) -> int:
        sizes = (self._form.sizes(batch.counts, batch.widths).sum() for batch in self._batches)
        return object.__sizeof__(self) + int(sum(sizes))

    def __repr__(self) -> str:
        return f"<spanmem.Column {self._field.name!r}: {len(self):,} of {self.type}>"

    def to_arrow(self) -> pa.ChunkedArray:
        fetch, schema = partial(access.give, self._memory), pa.schema([self._field])
        exports = (restore(self._form, batch, fetch, None) for batch in self._batches)
        return pa.chunked_array([cdata.to_record_batch(e, schema)[0] for e in exports], self.type)

    @property
    def values(self) -> Array:
        """A NumPy or CuPy view, on the current stream, which must not be written to.

        It holds its memory against the budget until it is collected. Dates and times come as the
        integers that Arrow stores. Raises where nulls or a type's meaning would be lost. A column
        that lies in several batches is copied into one first.
        """
        memory, form, dtype = self._memory, self._form, self._dtype()
        if not self._batches:
            return arrays.namespace(memory.gpu).empty(0, dtype)
        batch = self._batches[0]
        if len(self._batches) > 1:
            batch = concat_batches(memory, form, self._batches)
        node = form.columns[0]
        if batch.widths[node.mask] and not self._strip(batch, node.mask).all():
            raise ValueError(
                f"column {self._field.name!r} has nulls, which an array would lose; use to_arrow()"
            )
        values = self._strip(batch, node.data).view(dtype)
        if not memory.gpu:
            values.flags.writeable = False
        return values

    def _strip(self, batch: Batch, strip: int) -> Array:
        start = int(batch.offsets[strip])
        whole = access.lend(self._memory, batch.buffers[batch.homes[strip]])
        return whole[start : start + batch.rows * int(batch.widths[strip])]

    def _dtype(self) -> np.dtype[np.generic]:
        type, kinds = self.type, pa.types
        if kinds.is_boolean(type):
            return np.dtype(bool)
        if kinds.is_floating(type):
            return np.dtype(f"f{type.byte_width}")
        if kinds.is_unsigned_integer(type):
            return np.dtype(f"u{type.byte_width}")
        if kinds.is_integer(type) or (kinds.is_temporal(type) and not kinds.is_interval(type)):
            return np.dtype(f"i{type.byte_width}")
        raise TypeError(
            f"column {self._field.name!r} is {type}, which no array of numbers can hold; "
            "use to_arrow()"
        )

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)
