"""Builds logical plans by hand, and shows them as text, for the tests of the optimizer's rules."""

import textwrap

import pyarrow as pa

from spanmem.query.expr.nodes import AggregateCall, Call, ColumnRef, Literal
from spanmem.query.logical import nodes
from spanmem.query.logical.join import Join, JoinSpec
from spanmem.query.logical.plan import reader_counts


def col(name):
    return ColumnRef(name, pa.int64())


def call(function, *arguments, type=None):
    """A call of columns, given by their names, of Python values and of other calls."""

    def expr(given):
        if isinstance(given, str):
            return col(given)
        return given if isinstance(given, Call) else Literal(pa.scalar(given))

    return Call(function, tuple(map(expr, arguments)), type or pa.bool_())


def project(plan, *kept, **made):
    made = {name: col(each) if isinstance(each, str) else each for name, each in made.items()}
    return nodes.Project(plan, (*((name, col(name)) for name in kept), *made.items()))


def sums(plan, keys, **made):
    calls = ((name, AggregateCall("sum", col(each), pa.int64())) for name, each in made.items())
    return nodes.Aggregate(plan, tuple(keys), tuple(calls))


def sort(plan, key, limit=None):
    return nodes.Sort(plan, (nodes.SortKey(key),), limit)


def join(left, right, on, how="inner"):
    spec = JoinSpec.of((left.schema, right.schema), (on, on), True, how, "_right", False)
    return Join(left, right, spec)


def _expr(expr):
    if isinstance(expr, ColumnRef):
        return expr.name
    if isinstance(expr, Literal):
        return str(expr.value)
    arguments = expr.arguments if isinstance(expr, Call) else filter(None, [expr.argument])
    return f"{expr.function}({', '.join(map(_expr, arguments))})"


def _named(columns):
    texts = ((name, _expr(expr)) for name, expr in columns)
    return [name if name == text else f"{name}={text}" for name, text in texts]


def _details(node):
    match node:
        case nodes.Scan() | nodes.InMemory():
            return node.schema.names
        case nodes.Filter():
            return [_expr(node.predicate)]
        case nodes.Project():
            return _named(node.columns)
        case nodes.Aggregate():
            return [*node.keys, *_named(node.aggregates)]
        case nodes.Sort():
            limit = [] if node.limit is None else [f"limit={node.limit}"]
            return [*(key.name for key in node.keys), *limit]
        case nodes.Slice():
            return [str(node.offset), str(node.length)]
        case nodes.Distinct() | nodes.Repartition():
            return node.keys
        case nodes.RowIndex():
            return [node.name]
        case Join():
            return [node.spec.how, *node.schema.names]
    return []


def show(plan):
    """A node a line. A shared sub-plan is shown once, and then named by its number."""
    readers, numbers, lines, waiting = reader_counts(plan), {}, [], [(plan, 0)]
    while waiting:
        node, depth = waiting.pop()
        if node in numbers:
            lines.append("  " * depth + numbers[node])
            continue
        words = [type(node).__name__, *_details(node)]
        if readers[node] > 1 and node.inputs:
            numbers[node] = f"#{len(numbers) + 1}"
            words.append(numbers[node])
        lines.append("  " * depth + " ".join(words))
        waiting += [(source, depth + 1) for source in reversed(node.inputs)]
    return "\n".join(lines)


def assert_rewrites(rule, plan, before, after):
    """Check a plan's text before a rule and after it, and that a second pass changes nothing."""
    assert show(plan) == textwrap.dedent(before).strip()
    rewritten = rule(plan)
    assert show(rewritten) == textwrap.dedent(after).strip()
    assert rewritten.schema == plan.schema
    assert show(rule(rewritten)) == show(rewritten)
