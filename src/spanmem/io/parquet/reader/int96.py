"""Chooses the unit in which to read Spark's and Impala's 96-bit timestamps.

They count nanoseconds, over more years than 64 bits can. pyarrow silently wraps a date in 9999 if
it reads nanoseconds, and drops the last digits if it reads microseconds.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from spanmem.io.filesystems.paths import InputFile, map_on_threads, reporting_damage

_MAX_NANOSECOND_SECONDS = (1 << 63) // 10**9 - 1

FileAndColumns = tuple[InputFile, list[str]]


def choose_unit(found: Sequence[FileAndColumns]) -> str:
    """Read these files' columns, and return "ns" or "us". Raise if neither holds every value."""
    fits = map_on_threads(_fits_nanoseconds, found)
    if all(fits):
        return "ns"
    for (file, names), is_exact in zip(
        found, map_on_threads(_fits_microseconds, found), strict=True
    ):
        if not is_exact:
            raise ValueError(
                f"the 96-bit timestamps in {', '.join(names)} of {file.label} need nanoseconds, "
                f"but some in {found[fits.index(False)][0].label} lie outside the years 1677 to "
                "2262, which nanoseconds cannot count; read those files or columns apart"
            )
    return "us"


def _fits_nanoseconds(found: FileAndColumns) -> bool:
    """Say whether every timestamp lies within the years that nanoseconds can count."""
    # No other timestamp of Parquet is read as seconds.
    seconds = (ticks for unit, ticks in _timestamps(*found, "s") if unit == "s")
    return all((abs(ticks) <= _MAX_NANOSECOND_SECONDS).all() for ticks in seconds)


def _fits_microseconds(found: FileAndColumns) -> bool:
    """Say whether no digit is lost. The product wraps just as pyarrow's nanoseconds do."""
    pairs = zip(_timestamps(*found, "us"), _timestamps(*found, "ns"), strict=True)
    for (coarse_unit, coarse), (fine_unit, fine) in pairs:
        is_int96 = coarse_unit != fine_unit
        if is_int96 and not (coarse * 1000 == fine).all():
            return False
    return True


def _timestamps(
    file: InputFile, names: list[str], unit: str
) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """Read 96-bit timestamps in ``unit``, and yield each timestamp array's unit and values."""
    with reporting_damage(file.label, "Parquet"), file.open() as source:
        reader = pq.ParquetFile(
            source, coerce_int96_timestamp_unit=unit, pre_buffer=False, buffer_size=1 << 20
        )
        for record in reader.iter_batches(columns=names, use_threads=False):
            waiting = record.columns
            while waiting:
                values = waiting.pop()
                if pa.types.is_timestamp(values.type):
                    yield values.type.unit, values.drop_null().view(pa.int64()).to_numpy()
                elif pa.types.is_struct(values.type):
                    waiting += values.flatten()
                elif pa.types.is_nested(values.type):
                    waiting.append(values.values)
