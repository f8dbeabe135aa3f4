"""The queries, where their tables lie, and how one query is timed.

The queries are read from ``tpch-queries`` in the folder that ``SPANMEM_TEST_DATA`` names.
``BENCHMARK_QUERIES=1,9`` runs only some, and ``BENCHMARK_REPEATS`` sets the timed runs of each.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measure import Absent

TABLES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier")
Times = dict[int, float]
"""The seconds that each query took, by its number."""


@dataclass(frozen=True)
class Workload:
    """TPC-H at one scale. A table is the file or the folder ``folder / (name + suffix)``."""

    folder: Path
    suffix: str
    scale: float

    def path_of(self, table: str) -> Path:
        return self.folder / (table + self.suffix)

    @property
    def repeats(self) -> int:
        """The timed runs of a query, which follow one to warm up."""
        return int(os.environ.get("BENCHMARK_REPEATS", 1 if self.scale > 10 else 3))


def query_text(number: int) -> str:
    path = Path(os.environ.get("SPANMEM_TEST_DATA", ""), "tpch-queries", f"q{number:02}.sql")
    if not path.exists():
        raise Absent("SPANMEM_TEST_DATA with tpch-queries")
    return path.read_text()


def chosen_queries() -> dict[int, str]:
    """Return the text of each query to run, by its number."""
    chosen = os.environ.get("BENCHMARK_QUERIES")
    numbers = map(int, chosen.split(",")) if chosen else range(1, 23)
    return {number: query_text(number) for number in numbers}


def names_in(text: str) -> set[str]:
    """Return the words of some SQL, among which are its tables and columns."""
    return set(re.findall(r"\w+", text))


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
