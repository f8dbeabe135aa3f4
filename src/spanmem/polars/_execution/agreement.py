"""Describes what the ranks of a job must have alike, to get one result from one query.

The operators compare their plans, files and frames as they run, but allow each rank values of its
own, as a `Dataset` needs. Nothing else compares a query that the first rank leaves to Polars.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa

from spanmem.errors import Unsupported
from spanmem.polars._private_api import PolarsPlan, as_frame, kind_of, read_plan
from spanmem.polars._translation.plans import Query
from spanmem.query.expr.nodes import Expr, Literal
from spanmem.query.expr.traversal import walk
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join
from spanmem.query.logical.plan import LogicalPlan, bottom_up

_IPC_SCAN = re.compile(r"Ipc SCAN \[[^\]]*")
"""Only the text of a plan names the files of such a scan."""


def describe_values(query: Query | Unsupported) -> str:
    """Describe the literals in a query's expressions."""
    if isinstance(query, Unsupported):
        return "a query that only Polars can run"
    exprs = (expr for node in bottom_up(query.plan) for expr in _expressions_of(node))
    literals = {part for expr in exprs for part in walk(expr) if isinstance(part, Literal)}
    return f"a query with values of the checksum {_checksum(map(_hash_literal, literals))}"


def describe_inputs(lf: pl.LazyFrame) -> str:
    """Describe the frames and the files that a query reads, even if it cannot be translated."""
    inputs = read_plan(lf, pl.QueryOptFlags.none(), lambda plan: list(_inputs_of(plan)))
    return f"a query of frames and files with the checksum {_checksum(inputs)}"


def describe_sink(path: Any) -> str:
    """Describe where a sink writes, as far as ranks can compare that."""
    return f"a sink to {os.fspath(path)}" if isinstance(path, str | os.PathLike) else "a sink"


def _expressions_of(node: LogicalPlan) -> list[Expr]:
    match node:
        case nodes.Filter():
            return [node.predicate]
        case nodes.Project():
            return [expr for _, expr in node.columns]
        case nodes.Aggregate():
            return [call.argument for _, call in node.aggregates if call.argument is not None]
        case Join() if node.spec.residual:
            return [node.spec.residual.predicate]
    return []


def _inputs_of(plan: PolarsPlan) -> Iterator[object]:
    """Yield a hash of each frame, and the paths of each scan."""
    yield from _IPC_SCAN.findall(plan.text)
    waiting, seen = [plan.root], {plan.root}
    while waiting:
        plan.move_to(waiting.pop())
        inputs = set(plan.inputs())
        waiting += inputs - seen
        seen |= inputs
        with contextlib.suppress(Unsupported):  # Polars does not show every source.
            viewed: Any = None if inputs else plan.view()
            if kind_of(viewed) == "DataFrameScan":
                yield _hash_rows(as_frame(viewed.df))
            elif kind_of(viewed) == "Scan":
                yield viewed.paths


def _hash_literal(literal: Literal) -> int:
    value = literal.value
    is_list = isinstance(value, pa.ListScalar) and value.is_valid
    return _hash_rows(pl.Series(value.values if is_list else pa.repeat(value, 1)).to_frame())


def _hash_rows(frame: pl.DataFrame) -> int:
    """Hash rows in any order, since a Python set has another order on each rank."""
    hashable = frame.select(~pl.selectors.object())
    return int(hashable.hash_rows().sum()) if hashable.width else frame.height


def _checksum(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(sorted(set(map(repr, parts)))).encode()).hexdigest()[:8]
