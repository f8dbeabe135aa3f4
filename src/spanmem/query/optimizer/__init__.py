"""The rules that rewrite a logical plan, one a file. `optimize` applies them in turn."""

from spanmem.query.logical.plan import LogicalPlan


def optimize(plan: LogicalPlan) -> LogicalPlan:
    """Return a plan of the same rows and columns that does less work."""
    return plan
