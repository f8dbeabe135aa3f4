"""Finds the scans into which a join can push what it learns of its keys."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from spanmem.query.expr.nodes import ColumnRef
from spanmem.query.logical import nodes
from spanmem.query.logical.join import LEFT, RIGHT, Join
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table.kernels.key_index.ranges import is_stored_as_integer

_MAX_VISITS = 32  # so that the time to plan grows no faster than the plan


class PlanEdge(NamedTuple):
    """One input of a node."""

    reader: LogicalPlan
    position: int


class KeySource(NamedTuple):
    """A column of a scan that one side of a join has as its key with this number."""

    side: int
    key: int
    edge: PlanEdge
    column: str


def key_sources(join: Join, shared: set[LogicalPlan]) -> Iterator[KeySource]:
    """Yield the scans' columns in which a value that the other side lacks makes a row useless.

    The search stops at ``shared`` sub-plans, whose rows others need too.
    """
    spec = join.spec
    for key, names in enumerate(zip(*spec.keys, strict=True)):
        left, right = (join.inputs[side].schema.field(names[side]).type for side in (LEFT, RIGHT))
        is_signed = left != pa.uint64()  # A `ValueRange` takes the bits of a uint64 as signed.
        if spec.nulls_equal or left != right or not (is_signed and is_stored_as_integer(left)):
            continue
        for side in (LEFT, RIGHT):
            if not spec.keeps_unmatched(side):
                for edge, name in _scanned_columns(PlanEdge(join, side), names[side], shared):
                    yield KeySource(side, key, edge, name)


def _scanned_columns(
    start: PlanEdge, column: str, shared: set[LogicalPlan]
) -> Iterator[tuple[PlanEdge, str]]:
    waiting, visits = [(start, column)], 0
    while waiting and visits < _MAX_VISITS:
        edge, name = waiting.pop()
        node = edge.reader.inputs[edge.position]
        if isinstance(node, nodes.Scan | nodes.InMemory):
            yield edge, name
        elif node not in shared:
            waiting += _columns_below(node, name)
        visits += 1


def _columns_below(node: LogicalPlan, name: str) -> list[tuple[PlanEdge, str]]:
    """List the inputs' columns whose rows with some value give only rows with that value."""
    match node:
        case nodes.Filter() | nodes.Repartition() | nodes.Sort(limit=None) | nodes.Union():
            return [(PlanEdge(node, position), name) for position in range(len(node.inputs))]
        case nodes.Aggregate() | nodes.Distinct() if name in node.keys:
            return [(PlanEdge(node, 0), name)]
        case nodes.Project():
            expr = next(expr for given, expr in node.columns if given == name)
            return [(PlanEdge(node, 0), expr.name)] if isinstance(expr, ColumnRef) else []
        case Join():
            return _join_columns_below(node, name)
    return []


def _join_columns_below(join: Join, name: str) -> list[tuple[PlanEdge, str]]:
    spec = join.spec
    output = next(output for output in spec.outputs if output.name == name)
    side, other = output.side, 1 - output.side
    if output.is_shared or spec.keeps_unmatched(other):
        return []
    found = [(PlanEdge(join, side), output.source)]
    type = join.inputs[side].schema.field(output.source).type
    for own, partner in zip(spec.keys[side], spec.keys[other], strict=True):
        if own == output.source and join.inputs[other].schema.field(partner).type == type:
            found.append((PlanEdge(join, other), partner))
    return found
