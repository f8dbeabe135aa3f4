"""The columns that a generated kernel writes. They are allocated once their length is known."""

from dataclasses import dataclass

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer
from spanmem.memory.pools.ranges import round_up
from spanmem.query.codegen.builder import ALWAYS, CodeBuilder, Value
from spanmem.query.codegen.expressions import c_type
from spanmem.query.codegen.kernel import HEADERS
from spanmem.runtime.scalars import DeviceScalars
from spanmem.runtime.work import Work
from spanmem.table import types
from spanmem.table.flat_column import ColumnDescriptor, FlatColumn, ValueKind, width_of
from spanmem.table.kernels.offsets import NO_OFFSETS, Offsets
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.kernels.take.lists import write_taken_offsets
from spanmem.table.layout import BUFFER_ALIGNMENT, offset_width
from spanmem.table.record_batch import max_batch_bytes

_KERNELS = KernelModule(str(HEADERS / "copy_texts.cu"), cuda_file="copy_texts.cu")
_TEXTS_A_BLOCK = 32  # as in copy_texts.cu
POSITION = "position"
"""The variable that has the number of the row that is written."""


@dataclass(eq=False)
class OutputArray:
    """An array with an element for each output row. ``code`` is its address, or 0 with none."""

    width: int
    code: str
    word: int
    offset: int = 0


class OutputArrays:
    """Arrays that share one allocation."""

    def __init__(self, work: Work, code: CodeBuilder) -> None:
        self._work, self._code = work, code
        self._arrays: list[OutputArray] = []
        self._block: MemoryBlock | None = None

    @property
    def row_bytes(self) -> int:
        return sum(array.width for array in self._arrays)

    def add(self, width: int) -> OutputArray:
        self._arrays.append(OutputArray(width, self._code.word(), len(self._code.words) - 1))
        return self._arrays[-1]

    def store(self, element_type: str, width: int, value: str) -> OutputArray:
        """Add an array, and the statement that writes its element."""
        array = self.add(width)
        self._code.line(f"(({element_type}*){array.code})[{POSITION}] = {value};")
        return array

    def allocate(self, rows: int) -> None:
        """Make room for so many rows, and give the kernel the addresses."""
        nbytes = 0
        for array in self._arrays:
            array.offset = nbytes
            nbytes += round_up(rows * array.width, BUFFER_ALIGNMENT)
        if self._arrays:
            self._block = self._work.allocate(nbytes)
            for array in self._arrays:
                self._code.words[array.word] = self._block.address + array.offset

    def address_of(self, array: OutputArray) -> int:
        return self._code.words[array.word]

    def seal(self) -> Buffer | None:
        """Return the arrays' buffer, once the kernel has been queued. None if there is no array."""
        return self._work.make_spillable(self._block) if self._block else None


@dataclass(frozen=True)
class _OutputColumn:
    type: pa.DataType
    data: OutputArray
    """The values, or where each text starts."""
    mask: OutputArray | None
    lengths: OutputArray | None = None


class OutputColumns:
    """Columns of computed values. The kernel writes only where each text lies, and its length."""

    def __init__(self, work: Work, code: CodeBuilder) -> None:
        self._work = work
        self._kept, self._scratch = OutputArrays(work, code), OutputArrays(work, code)
        self._columns: list[_OutputColumn] = []

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def row_bytes(self) -> int:
        return self._kept.row_bytes + self._scratch.row_bytes

    def store(self, type: pa.DataType, value: Value) -> None:
        """Add a column, and the statements that write its value. A null is written as zeros."""
        element_type, mask = c_type(type), self._store_mask(value.valid)
        assert element_type is not None
        written = f"({value.valid} ? {value.code} : {element_type}{{}})" if mask else value.code
        if types.is_text(type):
            starts = self._scratch.store("const u8*", 8, f"{written}.bytes")
            lengths = self._scratch.store("i64", 8, f"{written}.length")
            self._columns.append(_OutputColumn(type, starts, mask, lengths))
        else:
            data = self._kept.store(element_type, width_of(type), written)
            self._columns.append(_OutputColumn(type, data, mask))

    def add(self, type: pa.DataType, valid: str) -> str:
        """Add a fixed-width column that the caller writes, and return its address."""
        data = self._kept.add(width_of(type))
        self._columns.append(_OutputColumn(type, data, self._store_mask(valid)))
        return data.code

    def _store_mask(self, valid: str) -> OutputArray | None:
        return None if valid == ALWAYS else self._kept.store("bool", 1, valid)

    def allocate(self, rows: int) -> None:
        self._kept.allocate(rows)
        self._scratch.allocate(rows)

    def finish(self, rows: int) -> list[FlatColumn]:
        """Return the first rows, at least one, once the kernel has been queued."""
        buffer, columns = self._kept.seal(), []
        for column in self._columns:
            mask = (buffer, column.mask.offset) if buffer and column.mask else None
            if column.lengths:
                columns.append(self._copy_texts(column, column.lengths, rows).with_mask(mask))
            else:
                assert buffer is not None
                columns.append(FlatColumn(column.type, rows, (buffer, column.data.offset), mask))
        return columns

    def _copy_texts(self, column: _OutputColumn, lengths: OutputArray, rows: int) -> FlatColumn:
        """Sum the lengths into offsets, wait for their total, and copy the texts."""
        work = self._work
        index = ColumnDescriptor(int(ValueKind.SIGNED), 8, self._scratch.address_of(lengths))
        offsets, total = work.allocate(4 * (rows + 1)), DeviceScalars(work)
        target = Offsets(data=offsets.address, width=4)
        write_taken_offsets(work, rows, index, -1, NO_OFFSETS, target, total.address)
        (nbytes,) = total.read()
        if offset_width(nbytes) > 4 or (rows > 1 and nbytes > 2 * max_batch_bytes(work.runtime)):
            raise TakeTooLarge
        text = work.allocate(nbytes)
        arguments = self._scratch.address_of(column.data), offsets.address, text.address
        _KERNELS.run(work, "copy_texts", rows, *arguments, tile=_TEXTS_A_BLOCK)
        data, copied = work.make_spillable(offsets), work.make_spillable(text)
        return FlatColumn(column.type, rows, (data, 0), text=(copied, 0), text_bytes=nbytes)
