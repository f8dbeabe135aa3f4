"""The rules that rewrite a logical plan, one a file. `optimize` applies them in turn."""

from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.optimizer.merge_projections import merge_projections
from spanmem.query.optimizer.push_down_projection import push_down_projection

RULES = (push_down_projection, merge_projections)


def optimize(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan of the same rows and columns that does less work."""
    for rule in RULES:
        plan = rule(plan)
    return plan
