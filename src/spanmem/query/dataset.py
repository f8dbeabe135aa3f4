"""The lazy table that all ranks share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import pyarrow as pa

from spanmem.collectives.call import check_rank
from spanmem.collectives.ranks import same_ranks
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.io.parquet.writer.columns import check_writable
from spanmem.io.parquet.writer.compression import check_compression
from spanmem.io.parquet.writer.folder import ParquetFolderWriter
from spanmem.memory.owner import MemoryOwner
from spanmem.query import actions, function_steps, polars_steps, steps, write_parquet
from spanmem.query.logical import nodes
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.physical.executor import check_same_plan
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.scans.memory import MemoryScan
from spanmem.query.physical.task_context import PartitionBatch
from spanmem.query.planning import physical_plan
from spanmem.query.rank_filters import with_rank_filters
from spanmem.shuffle.ownership import MAX_PARTITIONS
from spanmem.table.record_batch import RecordBatch
from spanmem.table.table import Table

if TYPE_CHECKING:
    from polars import Expr

Names = str | Sequence[str]


class Dataset(MemoryOwner):
    """A table over all ranks, of any size. Make one with `read_parquet`, `from_arrow` and the like.

    Methods that give a dataset only extend a plan, and check it. The others run the plan, each
    time anew, and all ranks must call them together.
    """

    ctx: Context
    """Internal: the ranks that share the rows."""
    plan: LogicalPlan
    """Internal: the logical plan of the rows, as the steps built it."""
    _last_run: PlanNode | None = None

    def __init__(self) -> None:
        raise TypeError("make a dataset with read_parquet, read_csv, from_arrow or the like")

    @classmethod
    def from_plan(cls, ctx: Context, plan: LogicalPlan) -> Self:
        """Internal: make the dataset of a plan's rows."""
        dataset = cls.__new__(cls)
        dataset.ctx = ctx
        dataset.plan = plan
        return dataset

    @classmethod
    def from_record_batches(
        cls, ctx: Context, schema: pa.Schema, batches: Iterable[RecordBatch]
    ) -> Self:
        """Internal: make a dataset that holds these batches, uncopied, as this rank's rows."""
        held = [PartitionBatch(0, batch) for batch in batches]
        return cls.from_plan(ctx, nodes.InMemory(MemoryScan(schema, held, "persisted")))

    def with_plan(self, plan: LogicalPlan) -> "Dataset":
        """Internal: make the dataset of another plan, on the same ranks."""
        return Dataset.from_plan(self.ctx, plan)

    def plan_to_run(self, columns: Sequence[str] | None = None) -> PlanNode:
        """Internal: choose the operators for an action that reads ``columns``, by default all.

        They are kept for `explain`. All ranks call this together.
        """
        plan = self.plan if columns is None else nodes.select(self.plan, columns)
        self._last_run = physical_plan(self.ctx, with_rank_filters(self.ctx, plan))
        return self._last_run

    @property
    def schema(self) -> pa.Schema:
        """The columns' names and types, which are known without running the plan."""
        return self.plan.schema

    def select(self, *names: "Names | Expr | Sequence[str | Expr]") -> "Dataset":
        """Keep these columns, in this order. Any may be one of Polars' expressions."""
        given = steps.listed(names)
        if any(map(polars_steps.is_expression, given)):
            return self.with_plan(polars_steps.select(self.plan, given))
        return self.with_plan(nodes.select(self.plan, steps.columns(self.schema, names, "select")))

    def drop(self, *names: Names) -> "Dataset":
        """Keep all columns but these."""
        dropped = steps.columns(self.schema, names, "drop", at_least=0)
        return self.select([name for name in self.schema.names if name not in dropped])

    def rename(self, names: Mapping[str, str]) -> "Dataset":
        """Rename columns by a dict of old names to new. All names must still be distinct."""
        return self.with_plan(steps.rename(self.plan, names))

    def filter(self, fn: "Callable[[Table], Any] | Expr") -> "Dataset":
        """Keep the rows for which ``fn(table)``, or an expression of Polars', is true and not null.

        Functions are pure, and are first called here on an empty table. One that only applies
        `Column`'s operators is not called again. Others may be called on several threads at once.
        """
        if polars_steps.is_expression(fn):
            return self.with_plan(polars_steps.filter(self.plan, fn))
        return self.with_plan(function_steps.filter(self.ctx.runtime, self.plan, fn))

    def with_columns(self, /, **fns: Any) -> "Dataset":
        """Add or replace columns, each by a function of a table or a constant.

        A function sees the input's columns, and those with new names that come before its own.
        The values may instead all be Polars' expressions.
        """
        if not fns:
            return self
        if polars_steps.are_expressions(fns, "with_columns"):
            return self.with_plan(polars_steps.with_columns(self.plan, fns))
        return self.with_plan(function_steps.with_columns(self.ctx.runtime, self.plan, fns))

    def map_batches(self, fn: Callable[[Table], Any], schema: pa.Schema | None = None) -> "Dataset":
        """Replace each batch of rows by ``fn(table)``.

        ``fn`` gives anything that `Table.from_arrow` takes, with any number of rows. With a
        ``schema`` it is not called on an empty table.
        """
        return self.with_plan(function_steps.map_batches(self.ctx.runtime, self.plan, fn, schema))

    def shuffle(self, on: Names, partitions: int | None = None) -> "Dataset":
        """Bring equal keys into one partition. Later steps and `write_parquet` make use of that."""
        if partitions is not None:
            partitions = whole_number("partitions", partitions, 1, MAX_PARTITIONS)
        keys = tuple(steps.keys(self.schema, on, "shuffle"))
        return self.with_plan(nodes.Repartition(self.plan, keys, partitions))

    def distinct(self, on: Names | None = None, keep: str = "any") -> "Dataset":
        """Keep one row for each value of ``on``, by default all columns: "any", or the "first"."""
        if keep not in ("any", "first"):
            raise ValueError(f"keep must be 'any' or 'first', not {keep!r}")
        keys = steps.keys(self.schema, self.schema.names if on is None else on, "distinct")
        kept: Literal["any", "first"] = "first" if keep == "first" else "any"
        return self.with_plan(nodes.Distinct(self.plan, tuple(keys), kept))

    def sort(self, by: Names, descending: bool | Sequence[bool] = False) -> "Dataset":
        """Sort the rows stably. NaNs are above all numbers, and nulls come last either way."""
        return self.with_plan(steps.sort(self.plan, by, descending))

    def head(self, n: int) -> "Dataset":
        """Keep the first ``n`` rows. After `sort`, only so many are kept and sorted."""
        return self.with_plan(nodes.Slice(self.plan, 0, whole_number("n", n, 0)))

    def join(
        self,
        other: "Dataset",
        on: Names | None = None,
        how: str = "inner",
        left_on: Names | None = None,
        right_on: Names | None = None,
        suffix: str = "_right",
        nulls_equal: bool = False,
    ) -> "Dataset":
        """Join with another dataset on equal keys. The rows come in any order.

        ``how`` is "inner", "left", "right", "full", "semi" or "anti". The result has the left
        columns and then the right, with ``suffix`` where a name is taken. A key in ``on`` appears
        once.
        """
        check_same_context(self, other, "join")
        keys = on, left_on, right_on
        return self.with_plan(steps.join(self.plan, other.plan, *keys, how, suffix, nulls_equal))

    def group_by(self, *keys: Names) -> "Grouping":
        """Group the rows for `Grouping.agg`. With no keys, the result has one row."""
        return Grouping(self, steps.keys(self.schema, keys, "group_by", at_least=0))

    def persist(self) -> "Dataset":
        """Run the plan, and keep its rows, spillable, until the result is closed or collected."""
        held = actions.persist(self.ctx, self.plan_to_run())
        return self.with_plan(nodes.InMemory(held))

    def count(self) -> int:
        """Count the rows of all ranks. Where Parquet's footers tell, no row is read."""
        return actions.count(self.ctx, self.plan_to_run(columns=[]))

    def collect(self, root: int | None = None) -> pa.Table | None:
        """Return all rows, outside the budget: on every rank, or on ``root`` and else None."""
        root = None if root is None else check_rank(self.ctx, "root", root)
        return actions.collect(self.ctx, self.plan_to_run(), root)

    def iter_batches(
        self, batch_size: int | None = None, equal_steps: bool = False
    ) -> Iterator[Table]:
        """Iterate over this rank's rows, in tables of ``batch_size``.

        The loop may stop early, or call collectives. With ``equal_steps`` the rows are first shared
        evenly, and all ranks get as many tables.
        """
        size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        return actions.iter_batches(self.ctx, self.plan_to_run(), size, equal_steps)

    def write_parquet(
        self,
        folder: str | os.PathLike[str],
        overwrite: bool = False,
        filesystem: Any = None,
        *,
        compression: str = "snappy",
    ) -> None:
        """Write a folder that appears whole or not at all, and records the rows' partitioning.

        One that exists raises `FileExistsError`. With ``overwrite``, one that is empty or holds one
        Parquet table is replaced once the new one is whole. It may be a URL, or on a
        ``filesystem`` of pyarrow's or fsspec's. ``compression`` is "snappy", "zstd" or "none".
        """
        check_compression(compression)
        plan = self.plan_to_run()
        schema = check_same_plan(self.ctx, plan, "write_parquet()")
        check_writable(schema)
        inputs = write_parquet.files_read_by(plan)
        destination = ParquetFolderWriter(
            self.ctx, folder, overwrite, filesystem, inputs, compression
        )
        with destination:
            destination.commit(write_parquet.write(self.ctx, plan, schema, destination.write))

    def explain(self) -> str:
        """Describe the optimized plan, a step a line. Nothing is run.

        After an action it is the plan that the action ran, with what that run chose.
        """
        return "\n".join((self._last_run or physical_plan(self.ctx, self.plan)).explain())

    def close(self) -> None:
        """Free the rows of `persist` or `from_arrow`. Datasets made from this one close too."""
        if held := rows_held_by(self.plan):
            held.batches = None
            self.ctx.runtime.memory.collect()

    def __repr__(self) -> str:
        columns = ", ".join(f"{field.name}: {field.type}" for field in self.schema)
        return f"<spanmem.Dataset: {columns}>"


class Grouping:
    """The groups that `Dataset.group_by` gives, waiting for their aggregates."""

    def __init__(self, _dataset: Dataset, _keys: list[str]) -> None:
        self._dataset, self._keys = _dataset, _keys

    def agg(self, /, **aggregates: "tuple[str | None, str] | Expr") -> Dataset:
        """Return the keys, and a column for each ``name=(column, aggregate)``.

        Aggregates are sum, count, min, max, mean, var, std and count_distinct, and pass over nulls.
        ``(None, "count")`` counts rows. The values may instead all be Polars' expressions.
        """
        are_polars = polars_steps.are_expressions(aggregates, "agg")
        group_by = polars_steps.group_by if are_polars else steps.group_by
        return self._dataset.with_plan(group_by(self._dataset.plan, self._keys, aggregates))


def rows_held_by(node: LogicalPlan) -> MemoryScan | None:
    """Return the rows of a node that `persist` or `from_arrow` made, or None for another node."""
    rows = node.rows if isinstance(node, nodes.InMemory) else None
    return rows if isinstance(rows, MemoryScan) else None


def check_dataset(ds: object, what: str) -> Dataset:
    """Return ``ds``, or raise a `TypeError` that calls it ``what`` if it is not a dataset."""
    if not isinstance(ds, Dataset):
        raise TypeError(
            f"{what} must be a dataset, not a {type(ds).__name__}; make one with from_arrow"
        )
    return ds


def check_same_context(first: Dataset, other: object, operation: str) -> None:
    """Raise unless ``other`` is a dataset on the same ranks as ``first``."""
    other = check_dataset(other, f"each input of {operation}")
    if not same_ranks(first.ctx, other.ctx):
        raise ValueError(f"cannot {operation} datasets of different contexts")
