"""Our operations as expressions of Dask's optimiser. All its private names are used here.

They keep three rules, on which everything that Dask does next depends:

- Neither is `Blockwise`. Dask looks through such an expression to see whether two columns are
  aligned, would find a merge's two inputs, and would shuffle each column by its index.
- Which columns are used never changes a row's partition, position or label. Dask pairs columns by
  position, even when it has computed them from copies of the expression with other columns.
- Neither tells Dask that its rows are partitioned by Dask's hash, or Dask would skip a shuffle that
  one of its joins needs.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import dask.dataframe as dd
from dask._collections import new_collection
from dask.dataframe.dask_expr import _expr as steps
from dask.dataframe.dask_expr._expr import Expr, Index, OpAlignPartitions, Projection
from dask.dataframe.dask_expr._groupby import (
    GroupByApplyConcatApply,
    GroupByShift,
    GroupByTransform,
)
from dask.dataframe.dask_expr._merge import Merge
from dask.dataframe.dask_expr._reductions import Reduction
from dask.dataframe.dask_expr._repartition import Repartition
from dask.dataframe.dask_expr.io.parquet import ToParquet
from dask.task_spec import Task, TaskRef

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._keys.wide_integers import may_be_wide
from spanmem.dask._merge.join import PandasJoin, wide_names
from spanmem.dask._merge.unmatched import MergeInput, add_gap_tasks
from spanmem.dask._shuffle.task_graph import ShuffleTaskGraph

PICK = "split-shuffle"
"""The scheduler never moves tasks of this name to an idle worker, with all that they pick from."""

_TRANSFORMS = (GroupByTransform, GroupByShift)
_ENDS = (Reduction, GroupByApplyConcatApply, steps.Head, steps.Tail, ToParquet)
"""These leave no partitions to look at, and give the same values from integers as from floats."""
_BY_VALUES = (
    *(Projection, Index, Merge, Repartition, steps.Assign, steps.Filter, steps.Partitions),
    *(steps.RenameFrame, steps.RenameSeries, steps.ResetIndex, steps.ToFrame),
    *(steps.LT, steps.LE, steps.GT, steps.GE, steps.EQ, steps.NE, steps.And, steps.Or),
    *(steps.Isin, steps.Between, steps.IsNa, steps.NotNull, steps.Fillna, steps.DropnaFrame),
)
"""These move, rename or test values, and so treat an integer as they do the equal float."""


class _HashPartitionedExpr(Expr):
    """The optimiser's rules for both of our expressions.

    One rule is for ``frame.x / frame.groupby(key).x.transform(...)``. Without known divisions, Dask
    does such arithmetic partition by partition, although the transform has shuffled the rows. So we
    tell Dask that the groups are together already, and refuse if they are not. We do not tell it
    otherwise, since Dask carries the claim through a broadcast join, after which it is false.
    """

    _defaults = {"claims_groups": False}  # noqa: RUF012

    def _group_keys(self) -> list[tuple[Hashable, ...]]:
        """Return the sets of columns whose equal values share a partition."""
        raise NotImplementedError

    def _narrowed_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        """Return the inputs, with only the columns that the ``wanted`` ones need."""
        raise NotImplementedError

    @functools.cached_property
    def unique_partition_mapping_columns_from_shuffle(self) -> set[tuple[Hashable, ...]]:
        if not self.claims_groups or self.npartitions == 1:
            return set()
        # Group-bys read each tuple as a set. Joins need an equal tuple, which a repeat rules out.
        return {(*names, names[0]) for names in self._group_keys()}

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if _feeds_misaligned_arithmetic(self, dependents):
            if self.claims_groups:
                raise ValueError(
                    "Dask would combine the result of a groupby's transform with other rows than "
                    "it belongs to; first bring each group together with spanmem.dask.shuffle"
                )
            return parent.substitute(self, self.substitute_parameters({"claims_groups": True}))
        wanted = _used_columns(self, parent, dependents)
        if wanted is None:
            return None
        return parent.substitute(self, self.substitute_parameters(self._narrowed_operands(wanted)))


class SpanmemShuffle(_HashPartitionedExpr):
    """Partitions a frame by the hash of its keys."""

    _parameters = ["frame", "keys", "outputs", "claims_groups"]  # noqa: RUF012

    @functools.cached_property
    def _meta(self) -> Any:
        return self.frame._meta

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * (int(self.outputs) + 1)

    def _layer(self) -> dict[Any, Task]:
        inputs = self.frame.__dask_keys__()
        return ShuffleTaskGraph(inputs, self._name, self.outputs, self.keys, self._meta, PICK).tasks

    def _group_keys(self) -> list[tuple[Hashable, ...]]:
        return [tuple(key.name for key in self.keys)]

    def _narrowed_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        needed = wanted + [key.name for key in self.keys]
        return {"frame": _projected(self.frame, lambda name: name in needed)}


class SpanmemMerge(_HashPartitionedExpr):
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
        return self.join.apply(self.left._meta, self.right._meta)

    @functools.cached_property
    def _broadcasts(self) -> bool:
        """Whether it still can, for the optimiser may change a side's number of partitions."""
        return bool(self.broadcast) and _can_broadcast(self.left, self.right, self.join)

    def _divisions(self) -> tuple[Any, ...]:
        if not self._broadcasts:
            return (None,) * (int(self.outputs) + 1)
        keeps_left_index = (
            self.right.npartitions == 1
            and self.join.right_index
            and self.join.left_is_complete
            and self._meta.index.dtype == self.left._meta.index.dtype
        )
        if keeps_left_index:
            return tuple(self.left.divisions)
        return (None,) * (int(max(self.left.npartitions, self.right.npartitions)) + 1)

    @functools.cached_property
    def _looks_for_gaps(self) -> bool:
        if not self.exact_dtypes or self.npartitions == 1:
            return False
        return bool(self.join.gaps_change_dtypes(self.left._meta, self.right._meta))

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        if self._looks_for_gaps and _ignores_dtypes(self, dependents):
            return parent.substitute(self, self.substitute_parameters({"exact_dtypes": False}))
        return super()._simplify_up(parent, dependents)

    def _add_gaps(self, tasks: dict[Any, Task]) -> TaskRef:
        """Add tasks that find the `PandasJoin.sides_with_gaps` of all rows, and return a reference."""
        left = MergeInput(self.left.__dask_keys__(), self.left._meta, self.left_keys)
        right = MergeInput(self.right.__dask_keys__(), self.right._meta, self.right_keys)
        outputs = None if self._broadcasts else self.outputs
        return add_gap_tasks(tasks, self._name, self.join, left, right, outputs, PICK)

    def _layer(self) -> dict[Any, Task]:
        tasks: dict[Any, Task] = {}
        gaps = self._add_gaps(tasks) if self._looks_for_gaps else ()
        left_wide = () if self.join.left_is_complete else _add_wide_names(tasks, self.left)
        right_wide = () if self.join.right_is_complete else _add_wide_names(tasks, self.right)
        sides = [self.left, self.right]
        if not self._broadcasts:
            sides = [
                _new(SpanmemShuffle, self.left, self.left_keys, self.outputs),
                _new(SpanmemShuffle, self.right, self.right_keys, self.outputs),
            ]
            for side in sides:
                tasks.update(side._layer())
        for number in range(self.npartitions):
            key = (self._name, number)
            frames = [
                TaskRef((side._name, number if side.npartitions > 1 else 0)) for side in sides
            ]
            tasks[key] = Task(
                key,
                PandasJoin.apply,
                self.join,
                *frames,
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
        return list(self.join.intact_keys(self.left._meta, self.right._meta))

    def _narrowed_operands(self, wanted: list[Hashable]) -> dict[str, Any]:
        is_needed = functools.partial(self.join.needs, wanted=wanted)
        return {
            "left": _projected(self.left, is_needed),
            "right": _projected(self.right, is_needed),
        }

    def rewrite(self, kind: str, rewritten: Any) -> Any:
        """Keep Dask from tuning the inputs of a broadcast join.

        Tuning combines the partitions of a Parquet read, the more the fewer columns are used. They
        are the result's partitions too, so its rows would change their labels with the columns.
        """
        if kind == "tune" and self._broadcasts:
            return self
        return super().rewrite(kind, rewritten)


def _can_broadcast(left: Any, right: Any, join: PandasJoin) -> bool:
    """Tell whether a side has one partition, and no unmatched rows that would be repeated."""
    if left.npartitions == 1 and right.npartitions == 1:
        return True
    if left.npartitions == 1:
        return join.how in ("inner", "right")
    return bool(right.npartitions == 1 and join.left_is_complete)


def _add_wide_names(tasks: dict[Any, Task], side: Any) -> TaskRef | tuple[()]:
    """Add tasks that find the `wide_names` of a whole side, and return a reference to those.

    They delay nothing, since a side that can get nulls is either shuffled or a single partition.
    """
    index = side._meta.index
    levels = [index.get_level_values(position).dtype for position in range(index.nlevels)]
    if not any(may_be_wide(dtype) for dtype in (*side._meta.dtypes, *levels)):
        return ()
    found = []
    for number, partition in enumerate(side.__dask_keys__()):
        key = (f"wide-integers-{side._name}", number)
        tasks[key] = Task(key, wide_names, TaskRef(partition))
        found.append(TaskRef(key))
    key = (f"all-wide-integers-{side._name}", 0)
    tasks[key] = Task(key, set.union, *found)
    return TaskRef(key)


def _used_columns(expression: Any, parent: Any, dependents: Any) -> list[Hashable] | None:
    """Return the columns that the graph selects from an expression, or None if it may use all.

    Dask's own rule takes any consumer to use only the columns that it gives. One that renames
    columns would then keep the whole expression, and the others would compute a narrower copy.
    """
    consumers = [parent, *(reference() for reference in dependents[expression._name])]
    used = []
    for consumer in consumers:
        if isinstance(consumer, Projection):
            used += consumer.columns
        elif consumer is not None and not isinstance(consumer, Index):
            return None
    return used


def _ignores_dtypes(expression: Any, dependents: Any) -> bool:
    """Tell whether the graph gives the same values if some partitions have floats for integers.

    It does if each way from the expression leads to one of the `_ENDS`, and all steps are known to
    go by values. A frame that nothing uses is the graph's result, so anything may be done with it.
    """
    waiting, seen = [(expression, False)], set()
    while waiting:
        node, has_ended = waiting.pop()
        consumers = [reference() for reference in dependents[node._name]]
        consumers = [consumer for consumer in consumers if consumer is not None]
        if not (consumers or has_ended) or not all(map(_goes_by_values, consumers)):
            return False
        for consumer in consumers:
            ends = has_ended or isinstance(consumer, _ENDS)
            if (consumer._name, ends) not in seen:
                seen.add((consumer._name, ends))
                waiting.append((consumer, ends))
    return True


def _goes_by_values(step: Any) -> bool:
    only_lists_results = not isinstance(step, Expr)
    if only_lists_results or isinstance(step, (_HashPartitionedExpr, *_ENDS, *_BY_VALUES)):
        return True
    # Arithmetic that is declared to give integers may overflow, where floats would not.
    return isinstance(step, steps.Binop) and getattr(step._meta, "dtype", None) == "float64"


def _feeds_misaligned_arithmetic(expression: Any, dependents: Any) -> bool:
    """Tell whether an operator combines these rows with a transform that has shuffled them."""
    if expression.npartitions == 1:
        return False
    derived = _derived([expression], dependents)
    transforms = [node for node in derived.values() if isinstance(node, _TRANSFORMS)]
    shuffled = _derived([node for node in transforms if node.need_to_shuffle], dependents)
    for node in shuffled.values():
        if isinstance(node, OpAlignPartitions):
            operands = [operand._name for operand in node.args]
            if any(name in derived and name not in shuffled for name in operands):
                return True
    return False


def _derived(sources: list[Any], dependents: Any) -> dict[str, Any]:
    """Return by name the sources and what is made of them, short of a reduction or of ours."""
    found = {source._name: source for source in sources}
    waiting = list(sources)
    while waiting:
        for reference in dependents[waiting.pop()._name]:
            node = reference()
            if (
                node is None
                or node._name in found
                or isinstance(node, Reduction | _HashPartitionedExpr)
            ):
                continue
            found[node._name] = node
            waiting.append(node)
    return found


def _projected(frame: Any, is_needed: Callable[[Hashable], bool]) -> Any:
    """Return the frame with only the needed columns, or itself if that is no gain or not safe."""
    names = frame._meta.columns
    kept = [name for name in names if is_needed(name)]
    # Selecting a name that several columns share would multiply them.
    if len(kept) < len(names) and names.is_unique and names.nlevels == 1:
        return frame[kept]
    return frame


def _new(kind: Any, *operands: Any) -> Any:
    """Make an expression. Dask's constructor has no annotations, so mypy refuses a direct call."""
    return kind(*operands)


def meta_of(frame: dd.DataFrame) -> Any:
    """Return an empty frame with the declared columns and index."""
    return frame._meta


def shuffled(frame: dd.DataFrame, keys: list[HashKey], outputs: int) -> dd.DataFrame:
    result: dd.DataFrame = new_collection(_new(SpanmemShuffle, frame, tuple(keys), outputs))
    return result


def merged(
    left: dd.DataFrame,
    right: dd.DataFrame,
    join: PandasJoin,
    keys: tuple[list[HashKey], list[HashKey]],
    outputs: int | None,
) -> dd.DataFrame:
    """Return the join of two frames. Only without ``outputs`` may a side be broadcast."""
    broadcast = outputs is None and _can_broadcast(left, right, join)
    outputs = outputs or max(left.npartitions, right.npartitions)
    left_keys, right_keys = tuple(keys[0]), tuple(keys[1])
    expression = _new(SpanmemMerge, left, right, join, left_keys, right_keys, outputs, broadcast)
    result: dd.DataFrame = new_collection(expression)
    return result
