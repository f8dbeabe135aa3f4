"""The rule that tells a sort how many of its first rows are read, so that it keeps no others."""

from spanmem.query.logical.nodes import Project, Slice, Sort
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes


def push_down_limit(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan whose sorts have the limits of the slices above them, through projections."""
    nodes = bottom_up(plan)
    shared = shared_nodes(nodes)
    rows_read: dict[LogicalPlan, int] = {}
    for node in reversed(nodes):
        if isinstance(node, Slice | Project) and node.input not in shared:
            count = rows_read.get(node)
            count = _rows_read_by(node, count) if isinstance(node, Slice) else count
            if count:
                rows_read[node.input] = count
    if not any(isinstance(node, Sort) for node in rows_read):
        return plan

    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    max_rows: dict[LogicalPlan, int] = {}
    for node in nodes:
        inputs = [rebuilt[source] for source in node.inputs]
        if isinstance(node, Sort) and node in rows_read:
            limit = rows_read[node] if node.limit is None else min(node.limit, rows_read[node])
            rebuilt[node] = Sort(inputs[0], node.keys, limit)
            max_rows[node] = limit
        elif isinstance(node, Slice | Project) and node.input in max_rows:
            max_rows[node] = max_rows[node.input]
            is_idle = isinstance(node, Slice) and _keeps_all(node, max_rows[node])
            rebuilt[node] = inputs[0] if is_idle else on_inputs(node, inputs)
        else:
            rebuilt[node] = on_inputs(node, inputs)
    return rebuilt[plan]


def _rows_read_by(node: Slice, wanted: int | None) -> int | None:
    """Count the first rows that a slice needs in order to give ``wanted``. None stands for all."""
    lengths = [length for length in (node.length, wanted) if length is not None]
    return node.offset + min(lengths) if lengths and node.offset >= 0 else None


def _keeps_all(node: Slice, rows: int) -> bool:
    return node.offset == 0 and (node.length is None or node.length >= rows)
