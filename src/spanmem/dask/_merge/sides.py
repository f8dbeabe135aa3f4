"""Takes the rows of a join's result from one of its inputs, with nulls where that has none."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from spanmem.dask._keys.hash_keys import IndexLevel, values_of
from spanmem.dask._merge.matching import Rows


@dataclass(frozen=True)
class PandasJoinSide:
    """One input of a join, and the rows that the result takes from it.

    A *gap* is a row of the result that has no row of this side, and so has nulls in its columns.
    """

    frame: pd.DataFrame
    rows: Rows
    complete: bool
    """Whether, in this kind of join, every row of the result has a row of this side."""
    wide: Collection[Hashable]
    """The columns and levels that have wide integers in any partition of this side."""
    gaps_anywhere: bool
    """Whether some partition of the result is known to have a gap."""

    def columns(self, without: Collection[Hashable] = ()) -> pd.DataFrame:
        """Return this side's columns of the result, labelled by position."""
        frame = self.frame.drop(columns=[name for name in without if name in self.frame.columns])
        frame = frame.reset_index(drop=True)
        if not self._has_gaps():
            return frame.take(self.rows).reset_index(drop=True)
        at_risk = [name for name, dtype in frame.dtypes.items() if self._would_round(name, dtype)]
        if at_risk:
            frame = frame.astype(dict.fromkeys(at_risk, object))
        return self._with_nulls(frame).reset_index(drop=True)

    def level(self, position: int) -> pd.Series:
        """Return a level of this side's index, with a value for each row of the result."""
        values = series_of(self.frame, IndexLevel(position))
        if not self._has_gaps():
            return values.reindex(self.rows)
        if self._would_round(IndexLevel(position), values.dtype):
            values = values.astype(object)
        return self._with_nulls(values)

    def _has_gaps(self) -> bool:
        return not self.complete and (self.gaps_anywhere or bool((self.rows < 0).any()))

    def _with_nulls(self, values: Any) -> Any:
        """Take the rows, in dtypes that hold a null even if this partition gets none."""
        return values.reindex(np.append(self.rows, -1)).iloc[:-1]

    def _would_round(self, name: Hashable, dtype: Any) -> bool:
        return name in self.wide and isinstance(dtype, np.dtype) and dtype.kind in "iu"


def series_of(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return a column or an index level, labelled by position."""
    values = values_of(frame, name)
    return pd.Series(values, dtype=values.dtype, copy=False).reset_index(drop=True)
