"""What all rules need to rewrite a plan: which nodes are shared, and copying only on a change."""

from collections.abc import Iterable, Sequence

from spanmem.query.logical.plan import LogicalPlan


def shared_nodes(nodes: Iterable[LogicalPlan]) -> set[LogicalPlan]:
    """Find the nodes that are an input more than once. ``nodes`` lists each node of a plan."""
    seen, shared = set[LogicalPlan](), set[LogicalPlan]()
    for node in nodes:
        for source in node.inputs:
            (shared if source in seen else seen).add(source)
    return shared


def on_inputs(node: LogicalPlan, inputs: Sequence[LogicalPlan]) -> LogicalPlan:
    """Return the node itself if these are its inputs, and else a copy of it that reads them."""
    return node if tuple(inputs) == node.inputs else node.with_inputs(inputs)
