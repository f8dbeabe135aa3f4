"""Lets several readers of the same Parquet files share one scan, if its rows can wait in memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.rowwise.node import select
from spanmem.query.physical.scans.files import FileScan

_Reader = TypeVar("_Reader")


def share_scans(scans: Mapping[_Reader, FileScan], max_bytes: int) -> dict[_Reader, PlanNode]:
    """Replace each scan whose columns another reads anyway by a selection from that one.

    The shared scans have at most ``max_bytes`` together. They skip no row group, so a scan that its
    statistics have pruned stays as it is. This is for a plan of one rank, since budgets may differ.
    """
    by_files = defaultdict[str, dict[_Reader, ParquetSource]](dict)
    for reader, scan in scans.items():
        source = scan.source
        if isinstance(source, ParquetSource) and scan.estimated_rows == source.rows:
            by_files[source.name][reader] = source

    result: dict[_Reader, PlanNode] = dict(scans)
    for sources in by_files.values():
        if len(sources) == 1:
            continue
        widest = max(sources.values(), key=lambda source: len(source.schema))
        readers = [reader for reader, source in sources.items() if _has_all_of(widest, source)]
        if len(readers) < 2 or widest.nbytes > max_bytes:
            continue
        max_bytes -= widest.nbytes
        shared = FileScan(widest, ranks=1)
        shared.runs_for_each_reader = False
        for reader in readers:
            result[reader] = select(shared, {name: name for name in sources[reader].schema.names})
    return result


def _has_all_of(wide: ParquetSource, narrow: ParquetSource) -> bool:
    """Say whether one source gives the same rows as another, and all of its columns."""
    if wide.plan is not narrow.plan:
        if wide.plan.constants or narrow.plan.constants:
            return False
        same_files = wide.listing.files == narrow.listing.files
        if not (same_files and wide.plan.footer_keys == narrow.plan.footer_keys):
            return False
    names = set(wide.schema.names)
    return all(
        field.name in names and wide.schema.field(field.name) == field for field in narrow.schema
    )
