"""The expression of `spanmem.dask.shuffle`."""

import functools
from collections.abc import Hashable
from typing import Any

import dask.dataframe as dd
from dask.task_spec import Task

from spanmem.dask._expressions.base import HashPartitionedExpr, project
from spanmem.dask._expressions.dask_internals import meta_of, new_collection, new_expression
from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._shuffle.task_graph import shuffle_tasks


class SpanmemShuffle(HashPartitionedExpr):
    """Partitions a frame into ``outputs`` partitions by the hash of its keys."""

    _parameters = ["frame", "keys", "outputs", "claims_groups"]  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return meta_of(self.frame)

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (int(self.outputs) + 1)

    def _layer(self) -> dict[Any, Task]:
        inputs = self.frame.__dask_keys__()
        return shuffle_tasks(inputs, self._name, self.outputs, self.keys, self._meta)

    def _group_keys(self) -> list[tuple[Hashable, ...]]:
        return [tuple(key.name for key in self.keys)]

    def _projected_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        needed = wanted + [key.name for key in self.keys]
        return {"frame": project(self.frame, lambda name: name in needed)}


def shuffled(frame: dd.DataFrame, keys: list[HashKey], outputs: int) -> dd.DataFrame:
    """Return the lazy shuffle of a frame whose keys have been checked."""
    expression = new_expression(SpanmemShuffle, frame, tuple(keys), outputs)
    result: dd.DataFrame = new_collection(expression)
    return result
