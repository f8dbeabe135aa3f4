"""Prunes Parquet row groups and Hive folders whose statistics show that no row passes a filter."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from spanmem.io.predicates import expressions
from spanmem.io.predicates.expressions import ExpressionNode, FieldRef, FunctionCall, LiteralValue
from spanmem.io.predicates.literals import MIRRORED, Exact, exact_values, kind_of


@dataclass(frozen=True)
class ColumnStatistics:
    """What is known of a column in some rows. The defaults claim nothing.

    ``bounds`` enclose all values but nulls and NaNs, and need not occur themselves.
    """

    bounds: tuple[Exact, Exact] | None = None
    may_have_nulls: bool = True
    may_have_nans: bool = True
    may_have_values: bool = True


@dataclass(frozen=True)
class PossibleOutcomes:
    """What a condition may be for some rows. If it may be neither, it is null for all."""

    may_be_true: bool = True
    may_be_false: bool = True


ALL_NULL = ColumnStatistics(may_have_nans=False, may_have_values=False)
_UNKNOWN = PossibleOutcomes()


class Pruner:
    """Tests a filter against statistics. The filter's literals must have their columns' types."""

    def __init__(self, root: ExpressionNode) -> None:
        self._root = root
        self._calls = [node for node in expressions.walk(root) if isinstance(node, FunctionCall)]
        self._values: dict[ExpressionNode, list[Any]] = {}
        for call in self._calls:
            values = _literal_values(call)
            if values is not None and kind_of(values.type):
                exact = exact_values(values)
                if all(value == value for value in exact):  # a NaN has no place in the order
                    self._values[call] = sorted(exact)

    def may_match(
        self,
        statistics: Mapping[str, ColumnStatistics],
        known_outcomes: Mapping[ExpressionNode, PossibleOutcomes],
    ) -> bool:
        """Return False only if no row matches. ``known_outcomes`` has those of Hive conditions."""
        found = dict(known_outcomes)
        for call in self._calls:
            if call not in found:
                found[call] = self._outcomes(call, statistics, found)
        return _as_condition(self._root, statistics, found).may_be_true

    def _outcomes(
        self,
        call: FunctionCall,
        statistics: Mapping[str, ColumnStatistics],
        found: Mapping[ExpressionNode, PossibleOutcomes],
    ) -> PossibleOutcomes:
        if call.function in ("and", "and_kleene", "or", "or_kleene", "invert"):
            parts = [_as_condition(argument, statistics, found) for argument in call.arguments]
            return _combined(call.function, parts)
        known = _statistics_of(call.arguments[0], statistics) if call.arguments else None
        if known is None:
            return _UNKNOWN
        if call.function == "is_valid":
            return PossibleOutcomes(known.may_have_values, known.may_have_nulls)
        if call.function == "is_null":
            counts_nans = call.options is not None and call.options["nan_is_null"].as_py()
            may_be_true = known.may_have_nulls or (counts_nans and known.may_have_nans)
            return PossibleOutcomes(may_be_true, known.may_have_values)
        if call.function == "less" and call.arguments[0] is call.arguments[1]:
            # This is how `literals.compare` writes a comparison that no value passes.
            return PossibleOutcomes(False, known.may_have_values)
        if call not in self._values:
            return _UNKNOWN
        if call.function == "is_in":
            values, skip_nulls = expressions.value_set(call)
            return _looked_up(known, self._values[call], values.null_count > 0 and not skip_nulls)
        return _compared(call.function, known, self._values[call][0])


def _literal_values(call: FunctionCall) -> pa.Array | None:
    """Return the constants that a comparison or an ``is_in`` tests against, if it has any."""
    if call.function == "is_in":
        return expressions.value_set(call)[0]
    if call.function in MIRRORED:
        other = call.arguments[1]
        if isinstance(other, LiteralValue) and other.value.is_valid:
            return pa.repeat(other.value, 1)
    return None


def _statistics_of(
    node: ExpressionNode, statistics: Mapping[str, ColumnStatistics]
) -> ColumnStatistics | None:
    if isinstance(node, FieldRef) and len(node.path) == 1:
        return statistics.get(node.path[0])
    return None


def _as_condition(
    node: ExpressionNode,
    statistics: Mapping[str, ColumnStatistics],
    found: Mapping[ExpressionNode, PossibleOutcomes],
) -> PossibleOutcomes:
    if node in found:
        return found[node]
    known = _statistics_of(node, statistics)  # a column of booleans
    return _UNKNOWN if known is None else _compared("equal", known, True)


def _combined(function: str, parts: list[PossibleOutcomes]) -> PossibleOutcomes:
    """Combine the outcomes of the arguments of an and, an or or a not."""
    trues = [part.may_be_true for part in parts]
    falses = [part.may_be_false for part in parts]
    if function == "invert":
        return PossibleOutcomes(falses[0], trues[0])
    if function.startswith("and"):
        return PossibleOutcomes(all(trues), any(falses))
    return PossibleOutcomes(any(trues), all(falses))


def _compared(function: str, known: ColumnStatistics, value: Any) -> PossibleOutcomes:
    """Return what comparing a column with a constant may give."""
    if not known.may_have_values:
        return PossibleOutcomes(False, False)
    if known.bounds is None:
        return _UNKNOWN
    low, high = known.bounds
    below, equal, above = low < value, low <= value <= high, high > value
    # A NaN is unequal to everything, and fails every other comparison.
    nan = known.may_have_nans
    return {
        "equal": PossibleOutcomes(equal, below or above or nan),
        "not_equal": PossibleOutcomes(below or above or nan, equal),
        "less": PossibleOutcomes(below, equal or above or nan),
        "less_equal": PossibleOutcomes(below or equal, above or nan),
        "greater": PossibleOutcomes(above, below or equal or nan),
        "greater_equal": PossibleOutcomes(above or equal, below or nan),
    }[function]


def _looked_up(known: ColumnStatistics, ordered: list[Any], matches_null: bool) -> PossibleOutcomes:
    """Return what an ``is_in`` of these sorted values may give."""
    hit = miss = known.may_have_values
    if known.bounds is not None:
        low, high = known.bounds
        position = bisect_left(ordered, low)
        hit = position < len(ordered) and ordered[position] <= high
        miss = not hit or low != high or known.may_have_nans
    return PossibleOutcomes(
        hit or (known.may_have_nulls and matches_null),
        miss or (known.may_have_nulls and not matches_null),
    )
