"""The rules that rewrite a logical plan, one a file. `optimize` applies them in turn.

A rule keeps the rows, the order that each node promises, and the columns' names and types. It takes
time in proportion to the plan's size, and returns the nodes that it does not change as they are.
"""

from spanmem.query.logical.plan import LogicalPlan
from spanmem.query.optimizer.flatten_unions import flatten_unions
from spanmem.query.optimizer.merge_projections import merge_projections
from spanmem.query.optimizer.push_down_filter import push_down_filter
from spanmem.query.optimizer.push_down_limit import push_down_limit
from spanmem.query.optimizer.push_down_projection import push_down_projection
from spanmem.query.optimizer.unshare_selections import unshare_selections

RULES = (
    unshare_selections,
    push_down_filter,
    push_down_limit,
    push_down_projection,
    merge_projections,
    flatten_unions,
)


def optimize(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan of the same rows and columns that does less work."""
    for rule in RULES:
        plan = rule(plan)
    return plan
