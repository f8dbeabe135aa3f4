"""The sample by which two readers' tables are compared, without copying them off the device."""

import hashlib

import pyarrow as pa

_RANGES, _RANGE_ROWS = 200, 50


def sampled_ranges(rows: int) -> list[range]:
    """Return short ranges of rows, from the first row to the last."""
    starts = [(rows - _RANGE_ROWS) * number // (_RANGES - 1) for number in range(_RANGES)]
    return [range(start, start + _RANGE_ROWS) for start in starts]


def answer(rows: int, sample: pa.Table) -> str:
    """Describe a table by the values in its sample, whatever their width in memory."""
    values = repr([column.to_pylist() for column in sample.columns])
    return f"{rows} rows, {hashlib.sha256(values.encode()).hexdigest()}"
