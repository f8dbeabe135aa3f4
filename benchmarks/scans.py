"""Scans of TPC-H's lineitem from a Parquet file onto the device, beside libcudf."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa

import spanmem as sm
from benchmarks import inputs, scan_work
from benchmarks.libcudf_child import beside_libcudf
from benchmarks.measure import Absent, Result, agree, device_seconds, installed, median_of

_SCALE = 10
_Q1_COLUMNS = [
    "l_quantity",
    "l_extendedprice",
    "l_discount",
    "l_tax",
    "l_returnflag",
    "l_linestatus",
    "l_shipdate",
]


def _checked_answer(table: pa.Table, path: Path) -> str:
    """Check all rows against DuckDB's reading of the file, and return what libcudf must match."""
    import duckdb

    sides = duckdb.from_arrow(table), duckdb.read_parquet(str(path))
    totals = f"count(*), sum(hash({', '.join(table.column_names)}))"
    agree(*(side.aggregate(totals).fetchall() for side in sides))
    parts = [table.slice(rows.start, len(rows)) for rows in scan_work.sampled_ranges(len(table))]
    return scan_work.answer(len(table), pa.concat_tables(parts))


def scan(file_at_scale: Callable[[float], Path], columns: list[str] | None = None) -> Result:
    if not installed("duckdb"):
        raise Absent("duckdb")
    path = file_at_scale(_SCALE)

    def load() -> sm.Dataset:
        return sm.read_parquet(path, columns).persist()

    def timed() -> float:
        loaded = []
        taken = device_seconds(lambda: loaded.append(load()))
        loaded[0].close()
        return taken

    with sm.init(device="cuda"):
        ours_s = median_of(7, timed)
        answer = _checked_answer(load().collect(), path)
    return beside_libcudf(ours_s, answer, "scan", path=str(path), columns=columns)


CASES = {
    "scan-lineitem": partial(scan, inputs.lineitem),
    "scan-q1": partial(scan, inputs.lineitem, _Q1_COLUMNS),
    "scan-duckdb": partial(scan, inputs.lineitem_by_duckdb),
    "scan-polars": partial(scan, inputs.lineitem_by_polars),
}
