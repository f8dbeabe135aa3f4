"""Runs scans and local operators on libcudf, in a process of its own. See peer_process.py."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import libcudf
import pylibcudf as plc
import rmm

from benchmarks import operator_work, scan_work
from benchmarks.measure import device_seconds, median_of

Measurement = dict[str, Any]


def _measured(run: Callable[[], Any], answer_of: Callable[[Any], Any], note: str) -> Measurement:
    answer = answer_of(run())
    seconds = median_of(7, partial(device_seconds, run))
    return {"name": f"libcudf {libcudf.__version__}{note}", "seconds": seconds, "answer": answer}


def _table(array: cupy.ndarray) -> plc.Table:
    return plc.Table([plc.Column.from_array(array)])


def _array(column: plc.Column, dtype: str) -> cupy.ndarray:
    return cupy.asarray(column.data()).view(dtype)[: column.size()]


def scan(path: str, columns: list[str] | None) -> Iterator[Measurement]:
    def read(footers: Any = None) -> plc.Table:
        options = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([path])).build()
        if columns:
            options.set_column_names(columns)
        return plc.io.parquet.read_parquet(options, parquet_metadatas=footers).tbl

    def answer_of(table: plc.Table) -> str:
        ranges = scan_work.sampled_ranges(table.num_rows())
        rows = plc.Column.from_array(cupy.array([row for part in ranges for row in part], "i4"))
        sample = plc.copying.gather(table, rows, plc.copying.OutOfBoundsPolicy.DONT_CHECK)
        return scan_work.answer(table.num_rows(), sample.to_arrow())

    yield _measured(read, answer_of, "")
    footers = plc.io.parquet_metadata.read_parquet_footers(plc.io.SourceInfo([path]))
    yield _measured(partial(read, footers), answer_of, ", given the parsed footer")


def join(stored_rows: int) -> Iterator[Measurement]:
    stored, probe = map(_table, operator_work.join_keys(stored_rows))

    def answer_of(pairs: tuple[plc.Column, plc.Column]) -> list[int]:
        return operator_work.join_answer(*(_array(rows, "i4") for rows in pairs))

    run = partial(plc.join.inner_join, probe, stored, plc.types.NullEquality.UNEQUAL)
    yield _measured(run, answer_of, "")


def group_by(groups: int) -> Iterator[Measurement]:
    keys, values = map(_table, operator_work.keys_and_values(groups))

    def run() -> tuple[plc.Column, plc.Column]:
        request = plc.groupby.GroupByRequest(values.columns()[0], [plc.aggregation.sum()])
        distinct, (sums,) = plc.groupby.GroupBy(keys).aggregate([request])
        return distinct.columns()[0], sums.columns()[0]

    def answer_of(found: tuple[plc.Column, plc.Column]) -> list[int]:
        return operator_work.group_by_answer(_array(found[0], "i8"), _array(found[1], "f8"))

    yield _measured(run, answer_of, "")


def sort() -> Iterator[Measurement]:
    keys = _table(operator_work.sort_keys())
    orders = [plc.types.Order.ASCENDING], [plc.types.NullOrder.AFTER]
    run = partial(plc.sorting.stable_sorted_order, keys, *orders)
    yield _measured(run, lambda order: operator_work.sort_answer(_array(order, "i4")), "")


JOBS = {"scan": scan, "join": join, "group_by": group_by, "sort": sort}


def main() -> None:
    print(flush=True)
    for line in sys.stdin:
        job, options = json.loads(line)
        rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
        for measurement in JOBS[job](**options):
            print(json.dumps(measurement), flush=True)
        # Give the pools' memory back, for our side of the next case.
        rmm.mr.set_current_device_resource(rmm.mr.CudaMemoryResource())
        cupy.get_default_memory_pool().free_all_blocks()
        print(flush=True)


if __name__ == "__main__":
    main()
