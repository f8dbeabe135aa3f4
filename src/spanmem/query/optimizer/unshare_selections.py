"""The rule that gives each reader its own copy of a selection from files or from rows in memory.

Each reader's columns and conditions can then reach the scan. The planner joins the scans again
where that spares reading, and their rows fit in memory.
"""

from spanmem.query.expr.nodes import NamedExprs
from spanmem.query.expr.traversal import substitute
from spanmem.query.logical.nodes import InMemory, Project, Scan
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.merge_projections import is_selection
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes


def unshare_selections(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan with no shared node that only chooses and renames the columns of a scan."""
    nodes = bottom_up(plan)
    shared = {node for node in shared_nodes(nodes) if is_selection(node)}
    if not shared:
        return plan
    selections: dict[LogicalPlan, tuple[LogicalPlan, NamedExprs]] = {}
    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        if isinstance(node, Project) and is_selection(node):
            if isinstance(node.input, Scan | InMemory):
                selections[node] = node.input, node.columns
            elif node.input in selections:
                scan, inner = selections[node.input]
                sources = dict(inner)
                columns = tuple((name, substitute(expr, sources)) for name, expr in node.columns)
                selections[node] = scan, columns
        inputs = [
            Project(*selections[source])
            if source in shared and source in selections
            else rebuilt[source]
            for source in node.inputs
        ]
        rebuilt[node] = on_inputs(node, inputs)
    return rebuilt[plan]
