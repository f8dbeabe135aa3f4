"""`LogicalPlan`, the base of every logical node, and the ways to walk and rewrite a plan.

Nothing here recurses, since a plan may be thousands of nodes deep.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa


@dataclass(frozen=True, eq=False, repr=False)
class LogicalPlan(ABC):
    """A node of a logical plan, which stands for the plan below it too.

    Nodes compare and hash by identity. A node that several others read is a shared sub-plan: it
    gives them all the same rows, and is computed once unless it only reads or holds rows.
    """

    schema: pa.Schema = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "schema", self.derive_schema())

    @abstractmethod
    def derive_schema(self) -> pa.Schema:
        """Compute `schema` from the node's fields."""

    @property
    def inputs(self) -> tuple["LogicalPlan", ...]:
        return ()

    def with_inputs(self, inputs: Sequence["LogicalPlan"]) -> Self:
        """Copy the node onto other inputs."""
        return self


@dataclass(frozen=True, eq=False, repr=False)
class UnaryPlan(LogicalPlan):
    """The base of the nodes that have one input."""

    input: LogicalPlan

    @property
    def inputs(self) -> tuple[LogicalPlan, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[LogicalPlan]) -> Self:
        return replace(self, input=inputs[0])


def bottom_up(*roots: LogicalPlan) -> list[LogicalPlan]:
    """List each node of some plans once, after all of its inputs.

    A deep plan pickles if this list is pickled in its place.
    """
    listed: dict[LogicalPlan, None] = {}
    waiting = list(reversed(roots))
    while waiting:
        missing = [node for node in waiting[-1].inputs if node not in listed]
        if missing and waiting[-1] not in listed:
            waiting += reversed(missing)
        else:
            listed[waiting.pop()] = None
    return list(listed)


def reader_counts(root: LogicalPlan) -> Counter[LogicalPlan]:
    """Count how often each node is an input of another."""
    return Counter(source for node in bottom_up(root) for source in node.inputs)


def transform_up(root: LogicalPlan, rewrite: Callable[[LogicalPlan], LogicalPlan]) -> LogicalPlan:
    """Replace each node by what ``rewrite`` makes of it, once its inputs have been replaced.

    Shared sub-plans stay shared.
    """
    rewritten: dict[LogicalPlan, LogicalPlan] = {}
    for node in bottom_up(root):
        inputs = tuple(rewritten[source] for source in node.inputs)
        rewritten[node] = rewrite(node if inputs == node.inputs else node.with_inputs(inputs))
    return rewritten[root]
