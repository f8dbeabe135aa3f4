"""What a set of Parquet files holds, from their footers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spanmem.errors import DamagedData
from spanmem.files.paths import find_files, hive_columns
from spanmem.table import schemas

_FOOTER_THREADS = 8


@dataclass(frozen=True)
class RowGroup:
    """``nbytes`` is its size encoded but not compressed."""

    file: int
    number: int
    rows: int
    nbytes: int


@dataclass(frozen=True)
class Scan:
    """``constants`` has, for each of the last columns of ``schema``, its value in each file."""

    files: list[Path]
    schema: pa.Schema
    constants: list[pa.Array]
    row_groups: list[RowGroup]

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


def _footer(numbered: tuple[int, Path]) -> tuple[pa.Schema, list[RowGroup]]:
    index, path = numbered
    with naming_the_file(path), pq.ParquetFile(path) as file:
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        found = [RowGroup(index, i, g.num_rows, g.total_byte_size) for i, g in enumerate(groups)]
        return file.schema_arrow, [group for group in found if group.rows]


def scan(source: str) -> Scan:
    """``source`` is a file, a folder or a glob. Raises unless all its files have one schema."""
    root, files = find_files(source)
    schema, row_groups = None, []
    threads = ThreadPoolExecutor(_FOOTER_THREADS)
    try:
        for path, (own, groups) in zip(files, threads.map(_footer, enumerate(files)), strict=True):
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
    return Scan([file.absolute() for file in files], schema, constants, row_groups)
