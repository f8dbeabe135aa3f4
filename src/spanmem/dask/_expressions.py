"""Our operations as expressions of Dask's optimiser. All its private names are used here.

Neither tells Dask that its rows are partitioned by key. Dask would take that for its own hash, and
skip a shuffle that a join needs.
"""

import functools
from typing import Any

import dask.dataframe as dd
from dask._collections import new_collection
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    Expr,
    Projection,
    determine_column_projection,
)
from dask.task_spec import Task, TaskRef

from spanmem.dask._join import Join
from spanmem.dask._keys import Key
from spanmem.dask._stages import Stages

PICK = "split-shuffle"
"""The scheduler never moves tasks of this name to an idle worker, with all that they pick from."""


class SpanmemShuffle(Expr):
    _parameters = ["frame", "keys", "outputs"]  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (int(self.outputs) + 1)

    def _layer(self) -> dict[Any, Task]:
        inputs = self.frame.__dask_keys__()
        return Stages(inputs, self._name, self.outputs, self.keys, self._meta, PICK).tasks

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if isinstance(parent, Projection):
            wanted = _wanted(self, parent, dependents) + [key.name for key in self.keys]
            kept = [column for column in self.frame.columns if column in wanted]
            if _is_narrower(kept, self.frame):
                return type(self)(self.frame[kept], *self.operands[1:])[parent.operand("columns")]
        return None


class SpanmemMerge(Blockwise):
    """A side with one partition meets every partition of the other."""

    _parameters = ["left", "right", "join"]  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return self.join.meta(self.left._meta, self.right._meta)

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (int(max(self.left.npartitions, self.right.npartitions)) + 1)

    def _broadcast_dep(self, dep: Any) -> bool:
        return bool(dep.npartitions == 1)

    def _task(self, name: Any, index: int) -> Task:
        sides = (
            TaskRef((side._name, 0 if self._broadcast_dep(side) else index))
            for side in (self.left, self.right)
        )
        return Task(name, Join.apply, self.join, *sides, self._meta)

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if isinstance(parent, Projection):
            wanted, sides = _wanted(self, parent, dependents), []
            for side in (self.left, self.right):
                kept = [column for column in side.columns if self.join.needs(column, wanted)]
                sides.append(side[kept] if _is_narrower(kept, side) else side)
            if sides[0] is not self.left or sides[1] is not self.right:
                return type(self)(*sides, self.join)[parent.operand("columns")]
        return None


def _collection(kind: Any, *operands: Any) -> dd.DataFrame:
    frame: dd.DataFrame = new_collection(kind(*operands))
    return frame


def _wanted(expression: Expr, parent: Expr, dependents: Any) -> list[Any]:
    found = determine_column_projection(expression, parent, dependents)
    return found if isinstance(found, list) else [found]


def _is_narrower(kept: list[Any], frame: Any) -> bool:
    """Selecting a name that several columns share would multiply them."""
    names = frame._meta.columns
    return len(kept) < len(names) and names.is_unique and names.nlevels == 1


def meta_of(frame: dd.DataFrame) -> Any:
    """An empty frame with the declared columns and index."""
    return frame._meta


def shuffled(frame: dd.DataFrame, keys: list[Key], outputs: int) -> dd.DataFrame:
    return _collection(SpanmemShuffle, frame, tuple(keys), outputs)


def merged(left: dd.DataFrame, right: dd.DataFrame, join: Join) -> dd.DataFrame:
    return _collection(SpanmemMerge, left, right, join)
