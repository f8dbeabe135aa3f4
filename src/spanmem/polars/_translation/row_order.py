"""Removes the sorts that restore an order on which nothing depends.

Joins and aggregates give rows in any order. Wherever Polars promises one, the translation numbers
the rows before and sorts them after. Only the whole plan shows whether that order is ever seen.
"""

import re
from collections import defaultdict

from spanmem.polars._translation.builder import HELPER_PREFIX, PlanBuilder
from spanmem.query.expr.traversal import columns_of
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join
from spanmem.query.logical.plan import LogicalPlan, bottom_up

_SUBQUERY_ROW_ID = re.compile(r"__POLARS_CORR_.*_idx")
"""The row index that matches a correlated subquery's results to their rows. Any ids will do."""


def drop_unseen_sorts(root: LogicalPlan, builder: PlanBuilder) -> LogicalPlan:
    """Return the plan without such sorts. The optimizer then drops the row numbers."""
    if not builder.restoring_sorts:
        return root
    plan = bottom_up(root)
    is_order_seen = defaultdict[LogicalPlan, bool](bool, {root: True})
    numbers_seen: set[str] = set()
    for node in reversed(plan):
        is_seen = is_order_seen[node]
        if isinstance(node, nodes.Sort) and is_seen:
            numbers_seen.update(key.name for key in node.keys)
        if node in builder.restoring_sorts:
            continue
        if isinstance(node, nodes.Aggregate):  # This may give each group's first row number.
            arguments = (call.argument for name, call in node.aggregates if name in numbers_seen)
            numbers_seen.update(columns_of(filter(None, arguments)))
        if node not in builder.unstable_sorts and _sees_input_order(node, is_seen, numbers_seen):
            is_order_seen.update(dict.fromkeys(node.inputs, True))

    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    for node in plan:
        inputs = tuple(rebuilt[source] for source in node.inputs)
        if node in builder.restoring_sorts and not is_order_seen[node]:
            rebuilt[node] = inputs[0]
        else:
            rebuilt[node] = node if inputs == node.inputs else node.with_inputs(inputs)
    return rebuilt[root]


def _sees_input_order(node: LogicalPlan, is_own_order_seen: bool, numbers_seen: set[str]) -> bool:
    match node:
        case Join() | nodes.Aggregate():
            return False
        case nodes.Distinct():
            return node.keep == "first"
        case nodes.Project() | nodes.Filter() | nodes.Union() | nodes.Sort(limit=None):
            return is_own_order_seen
        case nodes.RowIndex() if node.name.startswith(HELPER_PREFIX):
            return is_own_order_seen or node.name in numbers_seen
        case nodes.RowIndex() if _SUBQUERY_ROW_ID.fullmatch(node.name):
            return is_own_order_seen
    return True
