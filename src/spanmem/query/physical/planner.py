"""Lowers a logical plan to operators. It makes no collective call, and runs nothing."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from spanmem.context import Context
from spanmem.query.expr.nodes import ColumnRef, Expr, column
from spanmem.query.functions.formatting import format_expr
from spanmem.query.logical import nodes, user_functions
from spanmem.query.logical.join import Join, JoinSpec
from spanmem.query.logical.plan import LogicalPlan, bottom_up
from spanmem.query.physical.aggregate.functions import AggregateSpec
from spanmem.query.physical.aggregate.group_by import Distinct, GroupBy
from spanmem.query.physical.compute import Filter, Project
from spanmem.query.physical.dictionary_codes import with_wide_codes
from spanmem.query.physical.exchange import HashShuffle, in_rank_order
from spanmem.query.physical.file_scan import FileScan
from spanmem.query.physical.join.distributed import DistributedJoin
from spanmem.query.physical.limit import Limit, TopK
from spanmem.query.physical.plan import PlanNode
from spanmem.query.physical.row_index import NumberRows
from spanmem.query.physical.scan import Concat
from spanmem.query.physical.sort import RangeSort
from spanmem.query.physical.user_functions import FunctionColumns, FunctionFilter, MapBatches
from spanmem.table.kernels.sort import sign_of


def lower(ctx: Context, root: LogicalPlan) -> PlanNode:
    """Return the operators of a plan. A shared sub-plan has one set of them."""
    lowered: dict[LogicalPlan, PlanNode] = {}
    for node in bottom_up(root):
        lowered[node] = _lower_node(ctx, node, [lowered[source] for source in node.inputs])
    return lowered[root]


def _lower_node(ctx: Context, node: LogicalPlan, inputs: list[PlanNode]) -> PlanNode:
    match node:
        case nodes.Scan():
            return FileScan(node.source, ctx.size)
        case nodes.InMemory():
            held: PlanNode = node.rows.open(ctx)
            return held
        case nodes.Filter():
            source = inputs[0]
            if isinstance(source, FileScan):
                source = FileScan(source.source, ctx.size, node.predicate)
            return Filter(source, node.predicate)
        case nodes.Project():
            return Project(inputs[0], node.columns)
        case nodes.Aggregate():
            return _aggregate(inputs[0], node)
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
        case Join():
            return with_wide_codes(lambda a, b: DistributedJoin(a, b, node.spec), *inputs)
        case user_functions.FunctionFilter():
            return FunctionFilter(inputs[0], node)
        case user_functions.FunctionColumns():
            return FunctionColumns(inputs[0], node)
        case user_functions.MapBatches():
            return MapBatches(inputs[0], node)
    raise TypeError(f"there is no operator for {type(node).__name__}")


def _select(source: PlanNode, names: Sequence[str]) -> PlanNode:
    if list(names) == source.schema.names:
        return source
    return Project(source, tuple((name, column(source.schema, name)) for name in names))


def _sort(source: PlanNode, node: nodes.Sort) -> PlanNode:
    names = [key.name for key in node.keys]
    signs = [sign_of(key.descending, key.nulls_first) for key in node.keys]
    if node.limit is None:
        return RangeSort(source, names, signs)
    if node.limit:
        source = RangeSort(TopK(source, names, signs, node.limit), names, signs)
    return Limit(source, node.limit)


def _aggregate(source: PlanNode, node: nodes.Aggregate) -> PlanNode:
    """Compute the aggregates' arguments as columns, each once, and then aggregate those."""
    names: dict[Expr, str] = {column(source.schema, key): key for key in node.keys}
    taken = set(source.schema.names)
    wanted = []
    for name, call in node.aggregates:
        argument = call.argument
        if isinstance(argument, ColumnRef):
            names[argument] = argument.name
        elif argument is not None and argument not in names:
            text = format_expr(argument)
            while text in taken:
                text += "'"
            names[argument] = text
            taken.add(text)
        argument_name = None if argument is None else names[argument]
        wanted.append(
            AggregateSpec(pa.field(name, call.type), argument_name, call.function, call.options)
        )
    columns = tuple((name, expr) for expr, name in names.items())
    if set(names.values()) != set(source.schema.names):
        source = Project(source, columns)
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
