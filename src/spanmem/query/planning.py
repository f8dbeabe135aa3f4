"""Turns a logical plan into the operators that run it."""

from spanmem.context import Context
from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.optimizer import optimize
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.planner import lower
from spanmem.query.physical.rowwise.node import Projection


def physical_plan(ctx: Context, plan: LogicalPlan) -> PlanNode:
    """Optimize a plan, and choose its operators. This makes no collective call."""
    root = lower(ctx, optimize(plan))
    if not root.schema.equals(plan.schema, check_metadata=True):
        # The rules keep names and types, but not all of pandas' metadata.
        if not root.inputs:
            root = Projection(root, {name: name for name in root.schema.names})
        root.schema = plan.schema
    return root
