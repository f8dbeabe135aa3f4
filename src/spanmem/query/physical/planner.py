"""Lowers a logical plan to operators. It makes no collective call, and runs nothing."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.codegen import kernel
from spanmem.query.expr.nodes import ColumnRef, Expr, column
from spanmem.query.expr.traversal import columns_of
from spanmem.query.logical import nodes, user_functions
from spanmem.query.logical.join import Join, JoinSpec
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.physical.aggregate.group_by import Distinct, GroupBy
from spanmem.query.physical.aggregate.spec import AggregateSpec
from spanmem.query.physical.exchange import HashShuffle, in_rank_order
from spanmem.query.physical.join.distributed import DistributedJoin, KeyFilterTarget
from spanmem.query.physical.join.key_pushdown import PlanEdge, key_sources
from spanmem.query.physical.limit import Limit, TopK
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.row_index import NumberRows
from spanmem.query.physical.rowwise.compute import filter_by, is_column, name_for, project
from spanmem.query.physical.rowwise.dictionary_codes import with_wide_codes
from spanmem.query.physical.rowwise.node import select
from spanmem.query.physical.rowwise.user_functions import (
    FunctionColumns,
    FunctionFilter,
    MapBatches,
)
from spanmem.query.physical.scans.files import FileScan, without_columns
from spanmem.query.physical.scans.kept import KeptScan
from spanmem.query.physical.scans.key_filter_point import KeyFilterPoint
from spanmem.query.physical.scans.memory import Concat
from spanmem.query.physical.scans.sharing import share_scans
from spanmem.query.physical.sort import RangeSort
from spanmem.table.kernels.sort import sign_of

_SHARED_SCAN_BUDGETS = 3
"""How many operators' budgets the rows that wait for a later reader may fill."""


def lower(ctx: Context, root: LogicalPlan) -> PlanNode:
    """Return the operators of a plan. A shared sub-plan has one set of them."""
    return _Lowering(ctx, root).result


class _Lowering:
    """Lowers each node after its inputs."""

    def __init__(self, ctx: Context, root: LogicalPlan) -> None:
        self._ctx = ctx
        listed = bottom_up(root)
        readers = Counter(source for node in listed for source in node.inputs)
        shared = {node for node, count in readers.items() if count > 1}
        self._key_sources = {
            node: list(key_sources(node, shared)) for node in listed if isinstance(node, Join)
        }
        self._filtered_columns = defaultdict[PlanEdge, dict[str, None]](dict)
        for sources in self._key_sources.values():
            for source in sources:
                self._filtered_columns[source.edge][source.column] = None
        self._predicates = _predicates_over_inputs(listed, shared)
        self._file_scans = self._plan_file_scans(listed)
        self._filter_points: dict[PlanEdge, KeyFilterPoint] = {}
        self._lowered: dict[LogicalPlan, PlanNode] = {}
        for node in listed:
            if node is root or not isinstance(node, nodes.Scan):
                self._lowered[node] = self._lower(node)
        self.result = self._lowered[root]

    def _plan_file_scans(self, listed: list[LogicalPlan]) -> Mapping[PlanEdge, PlanNode]:
        """Give each reader of files a scan of its own, unless sharing one spares reading."""
        ranks, scans = self._ctx.size, dict[PlanEdge, FileScan]()
        for reader in listed:
            for position, node in enumerate(reader.inputs):
                if isinstance(node, nodes.Scan):
                    predicate = self._predicates.get(reader)
                    scans[PlanEdge(reader, position)] = FileScan(node.source, ranks, predicate)
        if ranks > 1:
            return scans
        return share_scans(scans, _SHARED_SCAN_BUDGETS * self._ctx.runtime.operator_budget)

    def _lower(self, node: LogicalPlan) -> PlanNode:
        inputs = [self._input(PlanEdge(node, place)) for place in range(len(node.inputs))]
        if not isinstance(node, Join):
            return _lower_node(self._ctx, node, inputs)
        targets = [
            KeyFilterTarget(side, key, self._filter_points[edge].target, name)
            for side, key, edge, name in self._key_sources[node]
        ]
        return with_wide_codes(lambda a, b: DistributedJoin(a, b, node.spec, targets), *inputs)

    def _input(self, edge: PlanEdge) -> PlanNode:
        lowered = self._file_scans.get(edge) or self._lowered[edge.reader.inputs[edge.position]]
        if isinstance(lowered, KeptScan):
            lowered = lowered.for_reader(self._predicates.get(edge.reader))
        if edge in self._filtered_columns:
            columns = list(self._filtered_columns[edge])
            lowered = self._filter_points[edge] = KeyFilterPoint(lowered, columns)
        return lowered


def _predicates_over_inputs(
    listed: list[LogicalPlan], shared: set[LogicalPlan]
) -> dict[LogicalPlan, Expr]:
    """Find the nodes whose input's rows count only if they meet a predicate.

    Those are the filters, and the selections of columns that only a filter reads.
    """
    predicates: dict[LogicalPlan, Expr] = {}
    for node in listed:
        if isinstance(node, nodes.Filter):
            predicates[node], below = node.predicate, node.input
            if not isinstance(below, nodes.Project) or below in shared:
                continue
            if all(is_column(expr, name) for name, expr in below.columns):
                predicates[below] = node.predicate
    return predicates


def _lower_node(ctx: Context, node: LogicalPlan, inputs: list[PlanNode]) -> PlanNode:
    on_gpu = kernel.is_available(ctx.runtime)
    match node:
        case nodes.Scan():
            return FileScan(node.source, ctx.size)
        case nodes.InMemory():
            held: PlanNode = node.rows.open(ctx)
            return held
        case nodes.Filter():
            return filter_by(inputs[0], node.predicate, on_gpu)
        case nodes.Project():
            read = columns_of(expr for _, expr in node.columns)
            source = inputs[0] if read else without_columns(inputs[0], ctx.size)
            return project(source, node.columns, on_gpu)
        case nodes.Aggregate():
            return _aggregate(inputs[0], node, on_gpu)
        case nodes.Distinct():
            keeps_first = node.keep == "first"
            source = in_rank_order(inputs[0], ctx.size) if keeps_first else inputs[0]
            return with_wide_codes(lambda wide: Distinct(wide, node.keys, keeps_first), source)
        case nodes.Sort():
            source = in_rank_order(inputs[0], ctx.size)
            return with_wide_codes(lambda wide: _sort(wide, node), source)
        case nodes.Slice():
            return Limit(in_rank_order(inputs[0], ctx.size), node.length, node.offset)
        case nodes.Repartition():
            source = in_rank_order(inputs[0], ctx.size)
            return HashShuffle(source, node.keys, node.partitions, ctx.size)
        case nodes.RowIndex():
            return NumberRows(in_rank_order(inputs[0], ctx.size), node.name, node.offset)
        case nodes.Union():
            return Concat(inputs)
        case user_functions.FunctionFilter():
            return FunctionFilter(inputs[0], node)
        case user_functions.FunctionColumns():
            return FunctionColumns(inputs[0], node)
        case user_functions.MapBatches():
            return MapBatches(inputs[0], node)
    raise TypeError(f"there is no operator for {type(node).__name__}")


def _select(source: PlanNode, names: Sequence[str]) -> PlanNode:
    return select(source, {name: name for name in names})


def _sort(source: PlanNode, node: nodes.Sort) -> PlanNode:
    names = [key.name for key in node.keys]
    signs = [sign_of(key.descending, key.nulls_first) for key in node.keys]
    if node.limit is None:
        return RangeSort(source, names, signs)
    if node.limit:
        source = RangeSort(TopK(source, names, signs, node.limit), names, signs)
    return Limit(source, node.limit)


def _aggregate(source: PlanNode, node: nodes.Aggregate, on_gpu: bool) -> PlanNode:
    """Compute the aggregates' arguments as columns, each once, and then aggregate those."""
    names: dict[Expr, str] = {column(source.schema, key): key for key in node.keys}
    taken = set(source.schema.names)
    wanted = []
    for name, call in node.aggregates:
        argument = call.argument
        if isinstance(argument, ColumnRef):
            names[argument] = argument.name
        elif argument is not None and argument not in names:
            names[argument] = name_for(argument, taken)
        argument_name = None if argument is None else names[argument]
        wanted.append(
            AggregateSpec(pa.field(name, call.type), argument_name, call.function, call.options)
        )
    columns = tuple((name, expr) for expr, name in names.items())
    if set(names.values()) != set(source.schema.names):
        source = project(source, columns, on_gpu)
    return with_wide_codes(lambda wide: _group_by(wide, node.keys, wanted), source)


def _group_by(source: PlanNode, keys: Sequence[str], wanted: list[AggregateSpec]) -> PlanNode:
    """Plan the aggregates. Each distinct count has a plan of its own, joined to the others."""
    wanted = [_with_codes_of(source.schema, each) for each in wanted]
    usual = [each for each in wanted if each.function != "count_distinct"]
    parts: list[PlanNode] = [GroupBy(source, keys, usual)] if usual or not wanted else []
    for each in wanted:
        if each.function == "count_distinct":
            assert each.column is not None
            pairs = list(dict.fromkeys([*keys, each.column]))
            distinct = Distinct(_select(source, pairs), pairs)
            parts.append(GroupBy(distinct, keys, [replace(each, function="count")]))
    result = parts[0]
    for part in parts[1:]:
        spec = JoinSpec.of((result.schema, part.schema), (keys, keys), True, "inner", "", True)
        result = DistributedJoin(result, part, spec)
    return _select(result, [*keys, *(each.field.name for each in wanted)])


def _with_codes_of(schema: pa.Schema, aggregate: AggregateSpec) -> AggregateSpec:
    """Give the least or the greatest category the codes that its column has in this schema."""
    if not pa.types.is_dictionary(aggregate.field.type):
        return aggregate
    return replace(aggregate, field=aggregate.field.with_type(schema.field(aggregate.column).type))
