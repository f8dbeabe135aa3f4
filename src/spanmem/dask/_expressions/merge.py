"""The expression of `spanmem.dask.merge`."""

import functools
from collections.abc import Hashable
from typing import Any

import dask.dataframe as dd
from dask.task_spec import Task, TaskRef

from spanmem.dask._expressions.base import HashPartitionedExpr, project
from spanmem.dask._expressions.dask_internals import (
    meta_of,
    name_of,
    new_collection,
    new_expression,
    tasks_of,
)
from spanmem.dask._expressions.dtype_sensitivity import ignores_dtypes
from spanmem.dask._expressions.shuffle import SpanmemShuffle
from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._keys.wide_integers import may_be_wide, wide_names
from spanmem.dask._merge.join import PandasJoin
from spanmem.dask._merge.unmatched import MergeInput, add_gap_tasks


class SpanmemMerge(HashPartitionedExpr):
    """Joins two frames, after shuffling both into ``outputs`` partitions.

    With ``broadcast``, a side's only partition meets each partition of the other side instead.

    pandas makes floats of a whole column of integers if one row gets a null. So the join first goes
    over the keys alone, to learn whether any does. All of a broadcast join's larger side must wait
    for that answer, so the optimiser turns ``exact_dtypes`` off where the graph cannot tell.
    """

    _defaults = {"claims_groups": False, "exact_dtypes": True}  # noqa: RUF012

    _parameters = [  # noqa: RUF012
        "left",
        "right",
        "join",
        "left_keys",
        "right_keys",
        "outputs",
        "broadcast",
        "claims_groups",
        "exact_dtypes",
    ]

    @functools.cached_property
    def _meta(self) -> Any:
        return self.join.apply(meta_of(self.left), meta_of(self.right))

    @functools.cached_property
    def _broadcasts(self) -> bool:
        """Whether a side is broadcast. The optimiser may have changed its number of partitions."""
        return bool(self.broadcast) and _can_broadcast(self.left, self.right, self.join)

    def _divisions(self) -> tuple[Any, ...]:
        if not self._broadcasts:
            return (None,) * (int(self.outputs) + 1)
        keeps_left_index = (
            self.right.npartitions == 1
            and self.join.right_index
            and self.join.left_is_complete
            and self._meta.index.dtype == meta_of(self.left).index.dtype
        )
        if keeps_left_index:
            return tuple(self.left.divisions)
        return (None,) * (int(max(self.left.npartitions, self.right.npartitions)) + 1)

    @functools.cached_property
    def _looks_for_gaps(self) -> bool:
        """Whether the graph has a first pass over the keys, to find if any row is unmatched."""
        if not self.exact_dtypes or self.npartitions == 1:
            return False
        return bool(self.join.gaps_change_dtypes(meta_of(self.left), meta_of(self.right)))

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if self._looks_for_gaps and ignores_dtypes(self, dependents):
            return parent.substitute(self, self.substitute_parameters({"exact_dtypes": False}))
        return super()._simplify_up(parent, dependents)

    def _add_gap_tasks(self, tasks: dict[Any, Task]) -> TaskRef:
        """Add tasks that find the `PandasJoin.sides_with_gaps` of all rows. Return a reference."""
        left = MergeInput(self.left.__dask_keys__(), meta_of(self.left), self.left_keys)
        right = MergeInput(self.right.__dask_keys__(), meta_of(self.right), self.right_keys)
        outputs = None if self._broadcasts else self.outputs
        return add_gap_tasks(tasks, self._name, self.join, left, right, outputs)

    def _layer(self) -> dict[Any, Task]:
        tasks: dict[Any, Task] = {}
        gaps = self._add_gap_tasks(tasks) if self._looks_for_gaps else ()
        left_wide = () if self.join.left_is_complete else _add_wide_name_tasks(tasks, self.left)
        right_wide = () if self.join.right_is_complete else _add_wide_name_tasks(tasks, self.right)
        left, right = self.left, self.right
        if not self._broadcasts:
            left = new_expression(SpanmemShuffle, left, self.left_keys, self.outputs)
            right = new_expression(SpanmemShuffle, right, self.right_keys, self.outputs)
            tasks.update(tasks_of(left))
            tasks.update(tasks_of(right))
        for number in range(self.npartitions):
            key = (self._name, number)
            tasks[key] = Task(
                key,
                PandasJoin.apply,
                self.join,
                _partition_of(left, number),
                _partition_of(right, number),
                self._meta,
                number,
                left_wide,
                right_wide,
                gaps,
            )
        return tasks

    def _group_keys(self) -> list[tuple[Hashable, ...]]:
        if self._broadcasts:
            return []
        return list(self.join.intact_keys(meta_of(self.left), meta_of(self.right)))

    def _projected_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        is_needed = functools.partial(self.join.needs, wanted=wanted)
        return {"left": project(self.left, is_needed), "right": project(self.right, is_needed)}

    def rewrite(self, kind: str, rewritten: Any) -> Any:
        """Keep Dask from tuning the inputs of a broadcast join.

        Tuning combines the partitions of a Parquet read, the more the fewer columns are used. They
        are the result's partitions too, so its rows would change their labels with the columns.
        """
        if kind == "tune" and self._broadcasts:
            return self
        return super().rewrite(kind, rewritten)


def merged(
    left: dd.DataFrame,
    right: dd.DataFrame,
    join: PandasJoin,
    left_keys: list[HashKey],
    right_keys: list[HashKey],
    outputs: int | None,
) -> dd.DataFrame:
    """Return the lazy join of two frames. Only without ``outputs`` may a side be broadcast."""
    broadcast = outputs is None and _can_broadcast(left, right, join)
    outputs = outputs or max(left.npartitions, right.npartitions)
    expression = new_expression(
        SpanmemMerge, left, right, join, tuple(left_keys), tuple(right_keys), outputs, broadcast
    )
    result: dd.DataFrame = new_collection(expression)
    return result


def _can_broadcast(left: Any, right: Any, join: PandasJoin) -> bool:
    """Tell whether a side has one partition, and no unmatched rows that would be repeated."""
    if left.npartitions == 1 and right.npartitions == 1:
        return True
    if left.npartitions == 1:
        return join.how in ("inner", "right")
    return bool(right.npartitions == 1 and join.left_is_complete)


def _partition_of(side: Any, number: int) -> TaskRef:
    """Return a reference to a side's partition, or to its only one if it is broadcast."""
    return TaskRef((name_of(side), number if side.npartitions > 1 else 0))


def _add_wide_name_tasks(tasks: dict[Any, Task], side: Any) -> TaskRef | tuple[()]:
    """Add tasks that find the `wide_names` of a whole side, and return a reference to those.

    They delay nothing, since a side that can get nulls is either shuffled or a single partition.
    """
    meta = meta_of(side)
    levels = [meta.index.get_level_values(position) for position in range(meta.index.nlevels)]
    dtypes = [*meta.dtypes, *(level.dtype for level in levels)]
    if not any(may_be_wide(dtype) for dtype in dtypes):
        return ()
    per_partition = []
    for number, partition in enumerate(side.__dask_keys__()):
        key = (f"wide-integers-{name_of(side)}", number)
        tasks[key] = Task(key, wide_names, TaskRef(partition))
        per_partition.append(TaskRef(key))
    key = (f"all-wide-integers-{name_of(side)}", 0)
    tasks[key] = Task(key, set.union, *per_partition)
    return TaskRef(key)
