"""`PlanNode`, the base of every operator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.query.physical.metrics import OperatorMetrics
from spanmem.query.physical.task_context import (
    BatchSink,
    BatchStream,
    TaskContext,
)
from spanmem.table.interop import pandas_index


class PlanNode(ABC):
    """One operator of a physical plan. Only its ``notes`` and ``metrics`` change, with each run.

    A node starts when its reader opens it. It makes all its collective calls, then sends its
    `Partitioning` as metadata, and only then any rows. So a full channel never holds up a call that
    another rank is waiting for.
    """

    partitioning: Partitioning | None = None
    """How the rows are partitioned, as far as that is known before running."""
    concat_input_count = 1
    """The number of concatenated inputs. Rows are in order by input, and within one by rank."""
    is_local = False
    """Whether the node makes no collective call."""
    is_rowwise = False
    """Whether it works on each batch by itself."""
    takes_pending = False
    """Whether its inputs may give it `PendingBatch`es, whose steps it extends or runs."""

    def __init__(self, schema: pa.Schema, *inputs: "PlanNode") -> None:
        moves_rows = inputs and not self.is_rowwise
        self.schema = pandas_index.without_range(schema) if moves_rows else schema
        self.inputs, self.notes = inputs, list[str]()
        self.all_local: bool = self.is_local and all(node.all_local for node in inputs)
        self.open_scans: int = max((node.open_scans for node in inputs), default=0)
        """The most file scans that are open at once, and so share the memory for decoding."""
        self.estimated_rows: int = max((node.estimated_rows for node in inputs), default=0)
        """A guess at this rank's rows, which only says what a join should measure first."""
        self.estimated_share: float = min((node.estimated_share for node in inputs), default=1)
        """A guess at the share of its rows that the filters below it have left."""
        self.runs_for_each_reader = not inputs
        """Whether several readers each run the node, or else share the rows of one run."""
        self.metrics = OperatorMetrics()

    def signature(self) -> str:
        """Return a text that must be the same for this node on all ranks."""
        return self.describe()

    @abstractmethod
    def describe(self) -> str:
        """Return the node's line in `Dataset.explain`."""

    @abstractmethod
    async def run(
        self,
        ctx: Context,
        task: TaskContext,
        streams: list[BatchStream],
        sink: BatchSink,
    ) -> None: ...

    def concat_input_of(self, part: int) -> int:
        """Return the index of the concatenated input that a batch with this ``part`` came from.

        Without a concat it is 0, and ``part`` may be a hash partition instead.
        """
        return part if self.concat_input_count > 1 else 0

    def walk(self) -> Iterator["PlanNode"]:
        """Yield this node and each node that it depends on, once."""
        waiting, seen = [self], {self}
        while waiting:
            node = waiting.pop()
            yield node
            fresh = [source for source in dict.fromkeys(node.inputs) if source not in seen]
            waiting += fresh
            seen.update(fresh)

    def explain(self, measured: bool = False) -> Iterator[str]:
        """Yield a line for each node. ``measured`` adds this rank's last rows and time."""
        waiting, seen = [(self, 0)], set[PlanNode]()
        while waiting:
            node, depth = waiting.pop()
            line = "  " * depth + node.describe()
            if node in seen and not node.runs_for_each_reader:
                yield f"{line} [shared with the one above]"
                continue
            notes = node.notes + [str(node.metrics)] * (measured and node.metrics.has_run)
            yield line + (f" [last run: {', '.join(notes)}]" if notes else "")
            waiting += [(source, depth + 1) for source in reversed(node.inputs)]
            seen.add(node)


def column_indices(schema: pa.Schema, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(schema.get_field_index, names))
