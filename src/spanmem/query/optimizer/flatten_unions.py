"""The rule that makes one union of a union of unions."""

from spanmem.query.logical.nodes import Union
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.optimizer.rewriting import on_inputs, shared_nodes


def flatten_unions(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan in which no part of a union is a union, unless that one is shared."""
    nodes = bottom_up(plan)
    parts = (part for node in nodes if isinstance(node, Union) for part in node.parts)
    inner = {part for part in parts if isinstance(part, Union)}
    if not inner:
        return plan
    absorbed = inner - shared_nodes(nodes)
    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        if node in absorbed:
            continue
        inputs, waiting = [], list(reversed(node.inputs))
        while waiting:
            source = waiting.pop()
            if source in absorbed:
                waiting += reversed(source.inputs)
            else:
                inputs.append(rebuilt[source])
        rebuilt[node] = on_inputs(node, inputs)
    return rebuilt[plan]
