"""The rule that makes one projection of two, if either only chooses and renames columns."""

from spanmem.query.expr.nodes import ColumnRef
from spanmem.query.expr.traversal import substitute
from spanmem.query.logical.nodes import Project
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes


def merge_projections(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan with no two such projections in a row, and none that changes nothing."""
    nodes = bottom_up(plan)
    shared = shared_nodes(nodes)
    merged: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        inputs = [merged[source] for source in node.inputs]
        if isinstance(node, Project):
            merged[node] = _merged(node, inputs[0], inputs[0] in shared)
        else:
            merged[node] = on_inputs(node, inputs)
        if node in shared:
            shared.add(merged[node])
    return merged[plan]


def is_selection(node: LogicalPlan) -> bool:
    """Say whether a node is a projection that only chooses and renames columns."""
    return isinstance(node, Project) and all(isinstance(e, ColumnRef) for _, e in node.columns)


def _merged(outer: Project, source: LogicalPlan, is_shared: bool) -> LogicalPlan:
    """Return the equivalent of a projection of ``source``."""
    columns = outer.columns
    can_merge = not is_shared and (is_selection(source) or _reads_each_once(outer))
    if isinstance(source, Project) and can_merge:
        inner = dict(source.columns)
        columns = tuple((name, substitute(expr, inner)) for name, expr in columns)
        source = source.input
    keeps_names = all(isinstance(expr, ColumnRef) and expr.name == name for name, expr in columns)
    if keeps_names and outer.schema.names == source.schema.names:
        return source
    return outer if source is outer.input else Project(source, columns)


def _reads_each_once(node: Project) -> bool:
    """Say whether a node is a selection that repeats no column, so that none is computed twice."""
    chosen = {expr.name for _, expr in node.columns if isinstance(expr, ColumnRef)}
    return len(chosen) == len(node.columns)
