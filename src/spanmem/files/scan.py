"""What a set of Parquet files holds, from their footers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.errors import DamagedData
from spanmem.files.paths import find_files, hive_columns
from spanmem.table import schemas

_FOOTER_THREADS = 8
_MOST_NANOSECOND_SECONDS = (1 << 63) // 10**9 - 1


@dataclass(frozen=True)
class RowGroup:
    """``nbytes`` is its size encoded but not compressed."""

    file: int
    number: int
    rows: int
    nbytes: int


@dataclass(frozen=True)
class Scan:
    """``constants`` has, for each of the last columns of ``schema``, its value in each file.

    ``int96_unit`` is the unit in which to read Spark's and Impala's 96-bit timestamps.
    """

    files: list[Path]
    schema: pa.Schema
    constants: list[pa.Array]
    row_groups: list[RowGroup]
    int96_unit: str

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.row_groups)

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for group in self.row_groups)

    def share(self, rank: int, size: int) -> list[RowGroup]:
        """A rank's row groups. Shares are even runs, so rank order is input order."""
        sizes = np.array([group.nbytes + 1 for group in self.row_groups], float)
        owners = (sizes.cumsum() - sizes / 2) * size // sizes.sum()
        return [group for group, to in zip(self.row_groups, owners, strict=True) if to == rank]


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        detail = str(error).strip().splitlines()[0]
        raise DamagedData(f"{path} is cut off, damaged or not Parquet ({detail})") from None


def _footer(int96_unit: str, numbered: tuple[int, Path]) -> tuple[pa.Schema, list[RowGroup]]:
    index, path = numbered
    with (
        naming_the_file(path),
        pq.ParquetFile(path, coerce_int96_timestamp_unit=int96_unit) as file,
    ):
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        found = [RowGroup(index, i, g.num_rows, g.total_byte_size) for i, g in enumerate(groups)]
        return file.schema_arrow, [group for group in found if group.rows]


def _fits_nanoseconds(path: Path) -> bool:
    """pyarrow reads 96-bit timestamps as nanoseconds, and silently wraps a date in 9999."""

    def fits(values: pa.Array) -> bool:
        if values.type == pa.timestamp("s"):
            seconds = values.drop_null().view(pa.int64()).to_numpy()
            return bool((abs(seconds) <= _MOST_NANOSECOND_SECONDS).all())
        if pa.types.is_struct(values.type):
            return all(map(fits, values.flatten()))
        return not pa.types.is_nested(values.type) or fits(values.values)

    options = {"coerce_int96_timestamp_unit": "s", "pre_buffer": False, "buffer_size": 1 << 20}
    with naming_the_file(path), pq.ParquetFile(path, **options) as file:
        leaves = (file.schema.column(i) for i in range(file.metadata.num_columns))
        paths = [leaf.path + "." for leaf in leaves if leaf.physical_type == "INT96"]
        names = [n for n in file.schema_arrow.names if any(p.startswith(n + ".") for p in paths)]
        records = file.iter_batches(columns=names, use_threads=False) if names else ()
        return all(fits(column) for record in records for column in record.columns)


def scan(source: str) -> Scan:
    """``source`` is a file, a folder or a glob. Raises unless all its files have one schema."""
    root, files = find_files(source)
    schema, row_groups = None, []
    threads = ThreadPoolExecutor(_FOOTER_THREADS)
    try:
        unit = "ns" if all(threads.map(_fits_nanoseconds, files)) else "us"
        footers = threads.map(partial(_footer, unit), enumerate(files))
        for path, (own, groups) in zip(files, footers, strict=True):
            schema = own if schema is None else schemas.merge(schema, own, str(files[0]), str(path))
            row_groups += groups
    finally:
        threads.shutdown(cancel_futures=True)
    assert schema is not None
    constants = []
    for name, values in hive_columns(root, files).items():
        if name not in schema.names:
            schema = schema.append(pa.field(name, values.type))
            constants.append(values)
    return Scan([file.absolute() for file in files], schema, constants, row_groups, unit)
