"""The data that cases run on."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import Absent
from spanmem.cli import tpch

COLUMNS = ("key", "a", "b", "c")


@contextmanager
def lineitem(scale: float) -> Iterator[Path]:
    if not tpch.generator():
        raise Absent("tpchgen-cli")
    with tempfile.TemporaryDirectory() as folder:
        yield tpch.make_lineitem(Path(folder), scale)


@contextmanager
def tables(scale: float) -> Iterator[Path]:
    """A folder with all of TPC-H's."""
    if not tpch.generator():
        raise Absent("tpchgen-cli")
    with tempfile.TemporaryDirectory() as folder:
        tpch.make(Path(folder), scale)
        yield Path(folder)


@functools.cache
def _random_kernel() -> Any:
    import cupy

    steps = """
        unsigned long long z = (first + i + 1) * 0x9E3779B97F4A7C15ull;
        z = (z ^ z >> 33) * 0xFF51AFD7ED558CCDull;
        z = (z ^ z >> 33) * 0xC4CEB9FE1A85EC53ull;
        x = z ^ z >> 33;
    """
    return cupy.ElementwiseKernel("int64 first", "int64 x", steps, "fill_random")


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
