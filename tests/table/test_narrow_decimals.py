"""Decimals of up to 18 digits are stored in 8 bytes, whatever their Arrow type."""

from decimal import Decimal

import pyarrow as pa
import pytest

import spanmem as sm
from tests import samples

LARGEST = 10**18 - 1


def unchecked(type, numbers, valid=None):
    """Make an array of these stored integers, whether or not the type allows them."""
    data = b"".join(number.to_bytes(type.byte_width, "little", signed=True) for number in numbers)
    validity = valid and pa.array(valid).buffers()[1]
    return pa.Array.from_buffers(type, len(numbers), [validity, pa.py_buffer(data)])


@pytest.mark.parametrize(
    ("type", "width"),
    [
        (pa.decimal32(9, 2), 4),
        (pa.decimal128(1, 0), 8),
        (pa.decimal128(18, 2), 8),
        (pa.decimal256(18, 2), 8),
        (pa.decimal128(19, 2), 16),
        (pa.decimal256(19, 2), 32),
    ],
    ids=str,
)
def test_the_width_follows_the_precision(ctx, type, width):
    largest = 10**type.precision - 1
    data = pa.table({"v": unchecked(type, [largest, -largest, 0, -1])})
    table = sm.Table.from_arrow(data)
    assert table.nbytes == 4 * width
    assert table.to_arrow().equals(data)
    assert sm.Table.from_arrow(samples.DeviceArrayOnly(table)).to_arrow().equals(data)


@pytest.mark.parametrize("number", [10**5, -(10**5), 2**63, 2**64 + 1, -(2**64), 2**127 - 1])
@pytest.mark.parametrize("type", [pa.decimal128(5, 2), pa.decimal256(5, 2)], ids=str)
def test_a_value_beyond_its_precision_is_refused_unless_it_is_null(ctx, type, number):
    with pytest.raises(ValueError, match="more than 5 digits; give it a type with a higher"):
        sm.Table.from_arrow({"v": unchecked(type, [1, number])})
    table = sm.Table.from_arrow({"v": unchecked(type, [1, number], [True, False])})
    assert table.to_arrow()["v"].to_pylist() == [Decimal("0.01"), None]


@pytest.mark.parametrize("type", [pa.decimal128(18, 0), pa.decimal256(18, 0)], ids=str)
def test_results_that_outgrow_64_bits_are_exact(ctx, type):
    numbers = [LARGEST] * 20 + [-LARGEST, 7]
    data = pa.table({"v": unchecked(type, numbers)})
    column = sm.Table.from_arrow(data)["v"]
    assert (column * column).to_arrow().to_pylist() == [number**2 for number in numbers]
    assert (column + column).to_arrow().to_pylist() == [2 * number for number in numbers]
    assert column.cast(pa.decimal128(30, 10)).to_arrow().to_pylist() == numbers
    with pytest.raises(OverflowError):
        (column + 1).cast(type)
    totals = sm.from_arrow(data).group_by().agg(sum=("v", "sum"), least=("v", "min")).collect()
    assert totals.to_pylist() == [{"sum": sum(numbers), "least": -LARGEST}]
