"""The data that cases run on.

Files are made once, in a temporary folder. If ``BENCHMARK_DATA`` names a folder, they are kept
there for later runs, such as ``sf10/lineitem.parquet``.
"""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import Absent, installed
from benchmarks.tpch22.workload import TABLES
from spanmem.cli import tpch

COLUMNS = ("key", "a", "b", "c")
_MIX = """
    z *= 0x9E3779B97F4A7C15ull;
    z = (z ^ z >> 33) * 0xFF51AFD7ED558CCDull;
    z = (z ^ z >> 33) * 0xC4CEB9FE1A85EC53ull;
    x = z ^ z >> 33;
"""


@functools.cache
def _data_folder() -> Path:
    folder = os.environ.get("BENCHMARK_DATA")
    if not folder:
        folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder)
    os.makedirs(folder, exist_ok=True)
    return Path(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder on the disk of the inputs, and delete it afterwards."""
    with tempfile.TemporaryDirectory(dir=_data_folder()) as folder:
        yield Path(folder)


def _made_once(scale: float, name: str, make: Callable[[Path], object]) -> Path:
    """Return an input's path. If it is missing, ``make`` first writes it to the path it gets."""
    path = _data_folder() / f"sf{scale:g}" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with scratch_folder() as scratch:
            make(scratch / name)
            (scratch / name).rename(path)
    return path


def _tpch_table(name: str, scale: float) -> Path:
    def generate(path: Path) -> None:
        if not tpch.generator():
            raise Absent("tpchgen-cli")
        tpch.make(path.parent, scale, "--tables", name)

    return _made_once(scale, f"{name}.parquet", generate)


def lineitem(scale: float) -> Path:
    """Return TPC-H's lineitem as tpchgen-cli writes it."""
    return _tpch_table("lineitem", scale)


def lineitem_by_duckdb(scale: float) -> Path:
    """Return lineitem as DuckDB writes it by default."""

    def write(path: Path) -> None:
        if not installed("duckdb"):
            raise Absent("duckdb")
        import duckdb

        duckdb.read_parquet(str(lineitem(scale))).write_parquet(str(path))

    return _made_once(scale, "lineitem-duckdb.parquet", write)


def lineitem_by_polars(scale: float) -> Path:
    """Return lineitem as Polars writes it by default."""

    def write(path: Path) -> None:
        if not installed("polars"):
            raise Absent("polars")
        import polars

        polars.read_parquet(lineitem(scale)).write_parquet(path)

    return _made_once(scale, "lineitem-polars.parquet", write)


def tables(scale: float) -> Path:
    """Return a folder with all of TPC-H's tables."""
    paths = [_tpch_table(name, scale) for name in TABLES]
    return paths[0].parent


def tables_in_parts(scale: float, parts: int) -> Path:
    """Return a folder with a folder of files for each table. Nation and region have one file."""

    def generate(path: Path) -> None:
        if not tpch.generator():
            raise Absent("tpchgen-cli")
        tpch.make(path, scale, "--parts", str(parts))

    return _made_once(scale, f"{parts}-parts", generate)


@functools.cache
def _random_kernel() -> Any:
    import cupy

    steps = "unsigned long long z = first + i + 1;" + _MIX
    return cupy.ElementwiseKernel("int64 first", "int64 x", steps, "fill_random")


def mixed(array: Any) -> Any:
    """Return a hash of each item of a CuPy array of int64."""
    import cupy

    steps = "unsigned long long z = item;" + _MIX
    return cupy.ElementwiseKernel("int64 item", "int64 x", steps, "mix")(array)


def fill_random(array: Any, first: int) -> Any:
    """Fill a CuPy array with items ``first`` and on of one endless sequence of random int64."""
    return _random_kernel()(first, array)


def random_columns(nbytes: int, number: int = 0) -> dict[str, Any]:
    """Chunk ``number`` of that sequence, as four columns on the device."""
    import cupy

    chunk = fill_random(cupy.empty(nbytes // 8, "int64"), number * nbytes // 8)
    return dict(zip(COLUMNS, chunk.reshape(len(COLUMNS), -1), strict=True))


def wrapped(total: int) -> int:
    return total % (1 << 64)
