"""Gathers what the footers and the Hive folders of a scan prove about one of its columns."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from spanmem.io.parquet.metadata.footer import recall_footer
from spanmem.io.parquet.metadata.statistics import zone_map_of
from spanmem.io.parquet.reader.planning import ParquetScanPlan, RowGroup, keeps_bounds
from spanmem.io.predicates.zone_map import ALL_NULL, ColumnStatistics, ZoneMap
from spanmem.table import types


def gather_zone_map(plan: ParquetScanPlan, name: str, groups: Sequence[RowGroup]) -> ZoneMap:
    """Return a zone for each of some row groups, of which there is one or more.

    Footers that are no longer cached are read again.
    """
    parts = [
        _zones_in_file(plan, name, file, [group.number for group in own])
        for file, own in groupby(groups, attrgetter("file"))
    ]
    return ZoneMap.concatenate(parts)


def _zones_in_file(plan: ParquetScanPlan, name: str, file: int, numbers: list[int]) -> ZoneMap:
    known = ColumnStatistics()
    if name in plan.constants:
        known = ColumnStatistics.of_constant(plan.constants[name][file : file + 1])
    elif plan.unified.is_absent(file, name):
        known = ALL_NULL
    elif plan.trusts_statistics and plan.unified.files[file].stores(name):
        footer = recall_footer(plan.listing.files[file], plan.footer_keys[file])
        column = footer.schema.get_field_index(name)
        stored, read = footer.schema.field(column).type, plan.schema.field(name).type
        if keeps_bounds(types.plain(stored), types.plain(read)):
            zones = zone_map_of(footer, column)
            return zones if len(zones) == len(numbers) else zones.take(numbers)
    return ZoneMap.of([known]).take([0] * len(numbers))
