"""The statistics of a column in many row groups, and what they let a condition be in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.io.predicates.literals import Exact, exact_values, kind_of

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class ColumnStatistics:
    """What is known of a column in some rows. The defaults claim nothing.

    ``bounds`` enclose all values but nulls and NaNs, and need not occur themselves.
    """

    bounds: tuple[Exact, Exact] | None = None
    may_have_nulls: bool = True
    may_have_nans: bool = True
    may_have_values: bool = True

    @classmethod
    def of_constant(cls, value: pa.Array) -> "ColumnStatistics":
        """Describe rows that all have the one value of an array."""
        if value.null_count:
            return ALL_NULL
        if not kind_of(value.type) or pa.types.is_floating(value.type):
            return cls(may_have_nulls=False)
        (exact,) = exact_values(value)
        return cls((exact, exact), may_have_nulls=False, may_have_nans=False)


ALL_NULL = ColumnStatistics(may_have_nans=False, may_have_values=False)


@dataclass(frozen=True)
class PossibleOutcomes:
    """What a condition may be in each zone, or in all. If it may be neither, it is always null."""

    may_be_true: Flags | bool = True
    may_be_false: Flags | bool = True

    def negated(self) -> "PossibleOutcomes":
        return PossibleOutcomes(self.may_be_false, self.may_be_true)


UNKNOWN = PossibleOutcomes()


def all_of(parts: Sequence[PossibleOutcomes]) -> PossibleOutcomes:
    """Return the outcomes of an AND."""
    trues, falses = [p.may_be_true for p in parts], [p.may_be_false for p in parts]
    return PossibleOutcomes(reduce(and_, trues), reduce(or_, falses))


def any_of(parts: Sequence[PossibleOutcomes]) -> PossibleOutcomes:
    """Return the outcomes of an OR."""
    return all_of([part.negated() for part in parts]).negated()


@dataclass(frozen=True)
class ZoneMap:
    """The `ColumnStatistics` of several zones, such as row groups, as arrays with an entry each.

    ``bounds`` has a row only for each zone that ``has_bounds``. Its entries are Python's objects,
    which compare exactly. Numbers are multiplied by ``factor``, which makes decimals whole, since
    fractions are slow to compare.
    """

    bounds: NDArray[Any]
    factor: int
    has_bounds: Flags
    may_have_nulls: Flags
    may_have_nans: Flags
    may_have_values: Flags

    @classmethod
    def of(cls, zones: Sequence[ColumnStatistics], factor: int = 1) -> "ZoneMap":
        bounds = [_scaled(bound, factor) for zone in zones for bound in zone.bounds or ()]
        return cls(
            bounds=np.array(bounds, object).reshape(-1, 2),
            factor=factor,
            has_bounds=np.array([zone.bounds is not None for zone in zones], np.bool_),
            may_have_nulls=np.array([zone.may_have_nulls for zone in zones], np.bool_),
            may_have_nans=np.array([zone.may_have_nans for zone in zones], np.bool_),
            may_have_values=np.array([zone.may_have_values for zone in zones], np.bool_),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["ZoneMap"]) -> "ZoneMap":
        """Put one map or more end to end. Their factors are powers of ten."""
        factor = max(part.factor for part in parts)
        bounds = [
            part.bounds if part.factor == factor else part.bounds * (factor // part.factor)
            for part in parts
        ]
        return cls(
            bounds=np.concatenate(bounds),
            factor=factor,
            has_bounds=np.concatenate([part.has_bounds for part in parts]),
            may_have_nulls=np.concatenate([part.may_have_nulls for part in parts]),
            may_have_nans=np.concatenate([part.may_have_nans for part in parts]),
            may_have_values=np.concatenate([part.may_have_values for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.has_bounds)

    def take(self, zones: Sequence[int]) -> "ZoneMap":
        """Return the zones with these numbers."""
        chosen = np.array(zones, np.int64)
        has_bounds = self.has_bounds[chosen]
        return ZoneMap(
            bounds=self.bounds[self.has_bounds.cumsum()[chosen[has_bounds]] - 1],
            factor=self.factor,
            has_bounds=has_bounds,
            may_have_nulls=self.may_have_nulls[chosen],
            may_have_nans=self.may_have_nans[chosen],
            may_have_values=self.may_have_values[chosen],
        )

    def compared(
        self, function: str, value: Exact, nan_is_greatest: bool = False
    ) -> PossibleOutcomes:
        """Return what comparing the column with a constant, which is no NaN, may give.

        A NaN in the column is unequal to everything and fails every other comparison, unless
        ``nan_is_greatest``.
        """
        # As an array, bytes would lose their trailing zeros, and a large integer its last digits.
        constant = np.array([_scaled(value, self.factor)], object)
        lows, highs = self.bounds.T
        below, above = self._where(lows < constant), self._where(highs > constant)
        equal = self._where((lows <= constant) & (highs >= constant))
        unordered: Flags | bool = self.may_have_nans
        if nan_is_greatest:
            above, unordered = above | unordered, False
        return {
            "equal": PossibleOutcomes(equal, below | above | unordered),
            "not_equal": PossibleOutcomes(below | above | unordered, equal),
            "less": PossibleOutcomes(below, equal | above | unordered),
            "less_equal": PossibleOutcomes(below | equal, above | unordered),
            "greater": PossibleOutcomes(above, below | equal | unordered),
            "greater_equal": PossibleOutcomes(above | equal, below | unordered),
        }[function]

    def looked_up(self, ordered: Sequence[Exact], matches_null: bool) -> PossibleOutcomes:
        """Return what an ``is_in`` of these sorted values, of which none is a NaN, may give."""
        values = np.array([_scaled(value, self.factor) for value in ordered], object)
        lows, highs = self.bounds.T
        is_within: Flags = np.asarray(
            values.searchsorted(lows, "left") < values.searchsorted(highs, "right")
        )
        hit = self._where(is_within)
        miss = self._where(~is_within | (lows != highs)) | self.may_have_nans
        if matches_null:
            return PossibleOutcomes(hit | self.may_have_nulls, miss)
        return PossibleOutcomes(hit, miss | self.may_have_nulls)

    def _where(self, by_bounds: Flags) -> Flags:
        """Extend what the bounds allow to all zones. Where there are none, any value may occur."""
        flags = self.may_have_values.copy()
        flags[self.has_bounds] = by_bounds
        return flags


def _scaled(value: Exact, factor: int) -> Exact:
    if isinstance(value, bytes) or (isinstance(value, float) and factor == 1):
        return value
    if isinstance(value, float) and np.isinf(value):
        return value
    scaled = (Fraction(value) if isinstance(value, float) else value) * factor
    return scaled.numerator if scaled.denominator == 1 else scaled
