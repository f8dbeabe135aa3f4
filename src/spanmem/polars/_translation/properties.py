"""What the shape of a logical plan proves about its rows."""

from spanmem.polars._sources.frames import FrameRows
from spanmem.query.expr.traversal import columns_of
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join
from spanmem.query.logical.plan import LogicalPlan


def row_count(plan: LogicalPlan) -> int | None:
    """Return the number of rows, if it is known without running anything."""
    while isinstance(plan, nodes.Project | nodes.RowIndex) or (
        isinstance(plan, nodes.Sort) and plan.limit is None
    ):
        plan = plan.input
    match plan:
        case nodes.Scan():
            return plan.source.rows
        case nodes.InMemory(rows=FrameRows() as rows):
            return rows.frame.height
        case nodes.Aggregate(keys=()):
            return 1
        case Join() if plan.spec.how == "inner" and not (plan.spec.keys[0] or plan.spec.residual):
            left, right = map(row_count, plan.inputs)
            return None if left is None or right is None else left * right
    return None


def is_constant(plan: LogicalPlan, names: list[str]) -> bool:
    """Say whether each of some columns is sure to have the same value in all rows."""
    waiting = [(plan, name) for name in names]
    seen = set(waiting)
    while waiting:
        sources = _sources_of(*waiting.pop())
        if sources is None:
            return False
        waiting += [source for source in sources if source not in seen]
        seen.update(sources)
    return True


def _sources_of(plan: LogicalPlan, name: str) -> list[tuple[LogicalPlan, str]] | None:
    """List the columns that must be constant for a node's column to be. None if it may vary."""
    match plan:
        case nodes.Project():
            return [(plan.input, each) for each in columns_of([dict(plan.columns)[name]])]
        case nodes.Filter() | nodes.Sort() | nodes.Slice() | nodes.Distinct():
            return [(plan.input, name)]
        case nodes.RowIndex() if name != plan.name:
            return [(plan.input, name)]
        case nodes.Aggregate() if name in plan.keys:
            return [(plan.input, name)]
        case Join():
            output = next(output for output in plan.spec.outputs if output.name == name)
            if not plan.spec.keeps_unmatched(1 - output.side):
                return [(plan.inputs[output.side], output.source)]
    return [] if row_count(plan) == 1 else None
