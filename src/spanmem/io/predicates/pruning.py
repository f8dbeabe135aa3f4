"""Prunes Parquet row groups and Hive folders whose statistics show that no row passes a filter."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from spanmem.io.predicates import expressions
from spanmem.io.predicates.expressions import ExpressionNode, FieldRef, FunctionCall, LiteralValue
from spanmem.io.predicates.literals import MIRRORED, exact_values, kind_of
from spanmem.io.predicates.zone_map import UNKNOWN, Flags, PossibleOutcomes, ZoneMap, all_of, any_of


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
        statistics: Mapping[str, ZoneMap],
        known_outcomes: Mapping[ExpressionNode, PossibleOutcomes],
    ) -> Flags | bool:
        """Say which row groups may match. ``known_outcomes`` has those of Hive conditions."""
        found = dict(known_outcomes)
        for call in self._calls:
            if call not in found:
                found[call] = self._outcomes(call, statistics, found)
        return _as_condition(self._root, statistics, found).may_be_true

    def _outcomes(
        self,
        call: FunctionCall,
        statistics: Mapping[str, ZoneMap],
        found: Mapping[ExpressionNode, PossibleOutcomes],
    ) -> PossibleOutcomes:
        if call.function in ("and", "and_kleene", "or", "or_kleene", "invert"):
            parts = [_as_condition(argument, statistics, found) for argument in call.arguments]
            return _combined(call.function, parts)
        known = _statistics_of(call.arguments[0], statistics) if call.arguments else None
        if known is None:
            return UNKNOWN
        if call.function == "is_valid":
            return PossibleOutcomes(known.may_have_values, known.may_have_nulls)
        if call.function == "is_null":
            counts_nans = call.options is not None and call.options["nan_is_null"].as_py()
            may_be_true = known.may_have_nulls | (counts_nans & known.may_have_nans)
            return PossibleOutcomes(may_be_true, known.may_have_values)
        if call.function == "less" and call.arguments[0] is call.arguments[1]:
            # This is how `literals.compare` writes a comparison that no value passes.
            return PossibleOutcomes(False, known.may_have_values)
        if call not in self._values:
            return UNKNOWN
        if call.function == "is_in":
            values, skip_nulls = expressions.value_set(call)
            return known.looked_up(self._values[call], values.null_count > 0 and not skip_nulls)
        return known.compared(call.function, self._values[call][0])


def _literal_values(call: FunctionCall) -> pa.Array | None:
    """Return the constants that a comparison or an ``is_in`` tests against, if it has any."""
    if call.function == "is_in":
        return expressions.value_set(call)[0]
    if call.function in MIRRORED:
        other = call.arguments[1]
        if isinstance(other, LiteralValue) and other.value.is_valid:
            return pa.repeat(other.value, 1)
    return None


def _statistics_of(node: ExpressionNode, statistics: Mapping[str, ZoneMap]) -> ZoneMap | None:
    if isinstance(node, FieldRef) and len(node.path) == 1:
        return statistics.get(node.path[0])
    return None


def _as_condition(
    node: ExpressionNode,
    statistics: Mapping[str, ZoneMap],
    found: Mapping[ExpressionNode, PossibleOutcomes],
) -> PossibleOutcomes:
    if node in found:
        return found[node]
    known = _statistics_of(node, statistics)  # a column of booleans
    return UNKNOWN if known is None else known.compared("equal", True)


def _combined(function: str, parts: Sequence[PossibleOutcomes]) -> PossibleOutcomes:
    """Combine the outcomes of the arguments of an and, an or or a not."""
    if function == "invert":
        return parts[0].negated()
    return all_of(parts) if function.startswith("and") else any_of(parts)
