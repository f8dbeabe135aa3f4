"""Builds tasks that find whether an outer join has gaps: rows with nulls in place of one side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from dask.task_spec import Task, TaskRef

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._merge.join import PandasJoin, distinct_keys
from spanmem.dask._shuffle.task_graph import shuffle_tasks


@dataclass(frozen=True)
class MergeInput:
    """One input of a join. ``partitions`` names its tasks, whose frames have at least the keys."""

    partitions: list[Any]
    meta: pd.DataFrame
    keys: Sequence[HashKey]


def add_gap_tasks(
    tasks: dict[Any, Task],
    name: str,
    join: PandasJoin,
    left: MergeInput,
    right: MergeInput,
    outputs: int | None,
) -> TaskRef:
    """Add the tasks, and return a reference to the `PandasJoin.sides_with_gaps` of all partitions.

    The keys are shuffled into ``outputs`` partitions. With None, one side has a single partition.
    """
    lefts = _add_distinct_key_tasks(tasks, f"left-keys-{name}", left, outputs)
    rights = _add_distinct_key_tasks(tasks, f"right-keys-{name}", right, outputs)
    per_partition = []
    for number in range(max(len(lefts), len(rights))):
        left_keys = TaskRef(lefts[number if len(lefts) > 1 else 0])
        right_keys = TaskRef(rights[number if len(rights) > 1 else 0])
        key = (f"gaps-{name}", number)
        tasks[key] = Task(key, PandasJoin.sides_with_gaps, join, left_keys, right_keys)
        per_partition.append(TaskRef(key))
    key = (f"all-gaps-{name}", 0)
    tasks[key] = Task(key, set.union, *per_partition)
    return TaskRef(key)


def _add_distinct_key_tasks(
    tasks: dict[Any, Task], name: str, side: MergeInput, outputs: int | None
) -> list[Any]:
    """Add tasks that give a side's distinct keys, and return their names."""
    columns = tuple(key.name for key in side.keys)
    distinct = [(f"distinct-{name}", number) for number in range(len(side.partitions))]
    for task, partition in zip(distinct, side.partitions, strict=True):
        tasks[task] = Task(task, distinct_keys, TaskRef(partition), columns)
    if outputs is None:
        return distinct
    keys = [replace(key, name=number) for number, key in enumerate(side.keys)]
    meta = distinct_keys(side.meta, columns)
    tasks.update(shuffle_tasks(distinct, name, outputs, keys, meta))
    return [(name, number) for number in range(outputs)]
