"""Finds the filters whose values differ between ranks, which the optimizer must not move.

A traced function may use a rank's own values, such as the keys of its partitions. Tested before a
shuffle or a join, its condition would see other rows.
"""

import hashlib
import pickle

from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.query.expr.nodes import Call, Expr, Literal
from spanmem.query.expr.traversal import walk
from spanmem.query.logical.nodes import Filter
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.logical.user_functions import RankFilter
from spanmem.query.optimizer.rewriting import on_inputs


def with_rank_filters(ctx: Context, plan: LogicalPlan) -> LogicalPlan:
    """Return the plan with a `RankFilter` for each such filter. All ranks call this together."""
    if ctx.size == 1:
        return plan
    nodes = bottom_up(plan)
    filters = [node for node in nodes if isinstance(node, Filter)]
    own = [_digest(node.predicate) for node in filters]
    # Ranks that have different numbers of filters are refused when their plans are compared.
    by_filter = zip(filters, zip(*all_gather(own, ctx), strict=False), strict=False)
    differing = {node for node, digests in by_filter if len(set(digests)) > 1}
    if not differing:
        return plan
    rebuilt: dict[LogicalPlan, LogicalPlan] = {}
    for node in nodes:
        inputs = [rebuilt[source] for source in node.inputs]
        if isinstance(node, Filter) and node in differing:
            rebuilt[node] = RankFilter(inputs[0], node.predicate)
        else:
            rebuilt[node] = on_inputs(node, inputs)
    return rebuilt[plan]


def _digest(predicate: Expr) -> bytes:
    digest = hashlib.sha256()
    for expr in walk(predicate):
        if isinstance(expr, Literal):
            digest.update(pickle.dumps(expr))
        else:
            named = (expr.function, expr.options) if isinstance(expr, Call) else expr.name
            digest.update(repr(named).encode())
    return digest.digest()
