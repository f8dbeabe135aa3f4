"""The ranges of columns that are stored as integers, and columns that are packed within those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from spanmem.device.kernels.module import KernelModule
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import allocate_filled, read_words
from spanmem.runtime.work import Work, run_operator
from spanmem.table.flat_column import INT64, FlatColumn, ValueKind, kind_and_width
from spanmem.table.kernels.key_index.structs import Digits

KERNELS = KernelModule(__file__)
TILE = 2048  # as in kernels.cu
_SIGN_BIT = 1 << 63
_ALL_BITS = (1 << 64) - 1
_MAX_WORDS = 1 << 63
_COLUMNS_A_WAIT = 64


@dataclass(frozen=True)
class ValueRange:
    """The least and the greatest stored integer of a column. A uint64's bits count as signed.

    A value's *digit* is its distance from ``low``. That of a null is `span` + 1.
    """

    low: int
    high: int
    has_nulls: bool
    """Whether the column has a null mask."""

    @property
    def span(self) -> int:
        return self.high - self.low

    @property
    def digits(self) -> int:
        """How many different digits there can be."""
        return self.span + 1 + self.has_nulls

    def describe(self, work: Work, column: FlatColumn) -> Digits:
        return Digits(column=column.descriptor(work), low=self.low, span=self.span)


def is_stored_as_integer(type: pa.DataType) -> bool:
    """Say whether a type's values are equal just if the integers of up to 8 bytes it stores are."""
    is_fixed_width = pa.types.is_primitive(type) or pa.types.is_decimal(type)
    unusual = pa.types.is_null, pa.types.is_decimal256, pa.types.is_interval
    if not is_fixed_width or any(test(type) for test in unusual):
        return False
    kind, _ = kind_and_width(type)
    return kind in (ValueKind.SIGNED, ValueKind.UNSIGNED)


def measure(runtime: Runtime, columns: Sequence[FlatColumn]) -> list[ValueRange]:
    """Find each column's range, which is that of 0 if it has no values. This waits for them."""

    def operation(some: Sequence[FlatColumn], work: Work) -> list[ValueRange]:
        found = allocate_filled(work, 16 * len(some)).address
        for number, column in enumerate(some):
            arguments = column.descriptor(work), found + 16 * number
            KERNELS.run(work, "find_extremes", column.rows, *arguments, tile=TILE)
        words = [word & _ALL_BITS for word in read_words(work, found, 2 * len(some))]
        ranges = []
        for column, not_least, greatest in zip(some, words[::2], words[1::2], strict=True):
            low, high = (not_least ^ _ALL_BITS) - _SIGN_BIT, greatest - _SIGN_BIT
            if low > high:
                low = high = 0
            ranges.append(ValueRange(low, high, column.mask is not None))
        return ranges

    ranges: list[ValueRange] = []
    for start in range(0, len(columns), _COLUMNS_A_WAIT):
        ranges += run_operator(
            runtime, partial(operation, columns[start : start + _COLUMNS_A_WAIT])
        )
    return ranges


def strides(ranges: Sequence[ValueRange]) -> list[int] | None:
    """Return what each key's digit is multiplied by in a row's *word*, and then the words' count.

    Gives None if the words would not fit 63 bits.
    """
    products = [1]
    for each in ranges:
        products.append(products[-1] * each.digits)
    return products if products[-1] < _MAX_WORDS else None


def as_one_key(
    runtime: Runtime, keys: Sequence[FlatColumn], ranges: Sequence[ValueRange]
) -> tuple[FlatColumn, ValueRange]:
    """Return a column whose digits are the rows' words, and its range. One key is not copied."""
    if len(keys) == 1:
        return keys[0], ranges[0]
    factors = strides(ranges)
    assert factors is not None

    def operation(work: Work) -> FlatColumn:
        rows = keys[0].rows
        words = work.allocate(8 * rows)
        for number, (key, own) in enumerate(zip(keys, ranges, strict=True)):
            arguments = own.describe(work, key), factors[number], int(number == 0), words.address
            KERNELS.run(work, "add_digits", rows, *arguments, tile=TILE)
        return FlatColumn(INT64, rows, (work.make_spillable(words), 0))

    return run_operator(runtime, operation), ValueRange(0, factors[-1] - 1, has_nulls=False)


def narrowed(runtime: Runtime, column: FlatColumn, own: ValueRange) -> FlatColumn | None:
    """Return a column's digits as the narrowest unsigned integers, or None if that saves nothing.

    This is frame-of-reference compression. The result shares the column's null mask.
    """
    width = next((width for width in (1, 2, 4) if own.span < 1 << 8 * width), column.width)
    if width >= column.width:
        return None

    def operation(work: Work) -> FlatColumn:
        digits = own.describe(work, column)
        block = work.allocate(width * column.rows)
        KERNELS.run(work, "narrow_digits", column.rows, digits, width, block.address, tile=TILE)
        type = pa.type_for_alias(f"uint{8 * width}")
        return FlatColumn(type, column.rows, (work.make_spillable(block), 0), column.mask)

    return run_operator(runtime, operation)
