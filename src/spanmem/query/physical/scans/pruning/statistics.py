"""Tests a predicate and runtime filters against the zone maps of row groups."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache, partial
from itertools import compress

import numpy as np
import pyarrow as pa

from spanmem.io.parquet.reader.planning import RowGroup
from spanmem.io.parquet.reader.source import ParquetSource
from spanmem.io.predicates.literals import MIRRORED, Exact, exact_values, kind_of
from spanmem.io.predicates.zone_map import (
    UNKNOWN,
    ColumnStatistics,
    Flags,
    PossibleOutcomes,
    ZoneMap,
    all_of,
    any_of,
)
from spanmem.query.expr.nodes import Call, ColumnRef, Expr, Literal
from spanmem.query.expr.traversal import columns_of, conjuncts
from spanmem.query.physical.key_filter import KeyFilter
from spanmem.table import types

_ZoneMaps = Callable[[str], ZoneMap]
_TRACED = "column."
"""The prefix of `Column`'s own functions, in which a NaN is unordered and not the greatest."""


def groups_that_may_pass(
    source: ParquetSource, groups: list[RowGroup], predicate: Expr
) -> list[RowGroup]:
    """Return those of some row groups in which a predicate may be true."""
    hive_columns = source.plan.constants.keys()

    def needs_footers(condition: Expr) -> bool:
        return not hive_columns >= set(columns_of([condition]))

    zone_maps = cache(partial(source.zone_map, groups=groups))
    for condition in sorted(conjuncts(predicate), key=needs_footers):
        if not groups:
            break
        may_be_true = _outcomes(condition, zone_maps).may_be_true
        if not np.all(may_be_true):
            groups = _chosen(groups, may_be_true)
            zone_maps = cache(partial(source.zone_map, groups=groups))
    return groups


def files_that_cannot_pass(
    folder_columns: Mapping[str, pa.Array], files: int, predicate: Expr
) -> frozenset[int]:
    """Return the files whose Hive folders rule a predicate out."""

    @cache
    def zone_map(name: str) -> ZoneMap:
        if name not in folder_columns:
            return ZoneMap.of([ColumnStatistics()] * files)
        values = folder_columns[name]
        return ZoneMap.of([ColumnStatistics.of_constant(values[i : i + 1]) for i in range(files)])

    may_be_true = np.broadcast_to(_outcomes(predicate, zone_map).may_be_true, files)
    return frozenset(np.flatnonzero(~may_be_true).tolist())


def groups_that_may_join(
    source: ParquetSource, groups: list[RowGroup], keys: KeyFilter
) -> list[RowGroup]:
    """Return those of some row groups that may have a value in the range of a join's keys."""
    if not groups:
        return []
    type = source.schema.field(keys.column).type
    return _chosen(groups, may_join(keys, type, partial(source.zone_map, groups=groups)))


def may_pass(predicate: Expr, zone_maps: _ZoneMaps) -> Flags | bool:
    """Flag the zones in which a predicate may be true."""
    return _outcomes(predicate, zone_maps).may_be_true


def may_join(keys: KeyFilter, type: pa.DataType, zone_maps: _ZoneMaps) -> Flags | bool:
    """Flag the zones that may have a value in the range of a join's keys."""
    if keys.low > keys.high:
        return False
    unit = unit_of(type)
    if unit is None or (pa.types.is_unsigned_integer(type) and keys.low < 0):
        return True  # The bits of a uint64 were taken as signed.
    zones = zone_maps(keys.column)
    reaches_low = zones.compared("greater_equal", keys.low * unit)
    reaches_high = zones.compared("less_equal", keys.high * unit)
    return all_of([reaches_low, reaches_high]).may_be_true


def unit_of(type: pa.DataType) -> Fraction | None:
    """Return what a zone map holds for a stored 1, if a type is stored as an integer."""
    if types.is_fixed_point(type):
        return Fraction(10) ** -types.scale_of(type)
    return Fraction(types.nanoseconds_per_unit(type)) if types.has_time_unit(type) else None


def _chosen(groups: list[RowGroup], flags: Flags | bool) -> list[RowGroup]:
    return list(compress(groups, np.broadcast_to(flags, len(groups)).tolist()))


def _outcomes(condition: Expr, zone_maps: _ZoneMaps) -> PossibleOutcomes:
    if condition.type != pa.bool_():
        return UNKNOWN
    match condition:
        case Literal(value):
            return PossibleOutcomes(value.as_py() is True, value.as_py() is False)
        case ColumnRef(name):
            return zone_maps(name).compared("equal", True)
        case Call("not", (argument,)):
            return _outcomes(argument, zone_maps).negated()
        case Call("and" | "or" as function, arguments):
            parts = [_outcomes(argument, zone_maps) for argument in arguments]
            return all_of(parts) if function == "and" else any_of(parts)
        case Call("is_null" | "is_not_null" as function, (ColumnRef(name),)):
            zones = zone_maps(name)
            is_null = PossibleOutcomes(zones.may_have_nulls, zones.may_have_values)
            return is_null if function == "is_null" else is_null.negated()
        case Call("is_in" | "column.is_in" as function, (ColumnRef() as column, Literal(listed))):
            finds_nulls = function.startswith(_TRACED) or any(condition.options)
            return _looked_up(column, listed, finds_nulls, zone_maps)
        case Call(function, (left, right)) if function.removeprefix(_TRACED) in MIRRORED:
            return _compared(function, left, right, zone_maps)
    return UNKNOWN


def _compared(function: str, left: Expr, right: Expr, zone_maps: _ZoneMaps) -> PossibleOutcomes:
    comparison = function.removeprefix(_TRACED)
    if isinstance(left, Literal):
        comparison, left, right = MIRRORED[comparison], right, left
    if not (isinstance(left, ColumnRef) and isinstance(right, Literal)):
        return UNKNOWN
    values = _comparable_values(left.type, pa.repeat(right.value, 1))
    if not values:
        return UNKNOWN
    nan_is_greatest = not function.startswith(_TRACED)
    return zone_maps(left.name).compared(comparison, values[0], nan_is_greatest)


def _looked_up(
    column: ColumnRef, listed: pa.Scalar, finds_nulls: bool, zone_maps: _ZoneMaps
) -> PossibleOutcomes:
    if not (isinstance(listed, pa.ListScalar) and listed.is_valid):
        return UNKNOWN
    values = _comparable_values(column.type, listed.values)
    if values is None:
        return UNKNOWN
    matches_null = finds_nulls and listed.values.null_count > 0
    return zone_maps(column.name).looked_up(sorted(values), matches_null)


def _comparable_values(column: pa.DataType, literals: pa.Array) -> list[Exact] | None:
    """Return the literals that are not null, if a column is compared with them exactly.

    Other pairs of types may be rounded to a common one, and categories have an order of their own.
    """
    if pa.types.is_dictionary(column) and not column.ordered:
        column = column.value_type
    both = column, literals.type
    is_exact = all(map(types.is_fixed_point, both)) or all(map(types.is_text, both))
    if not (kind_of(column) and (is_exact or column == literals.type)):
        return None
    values = exact_values(literals)
    return values if all(value == value for value in values) else None  # A NaN has no bound.
