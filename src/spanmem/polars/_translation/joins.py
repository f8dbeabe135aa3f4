"""Translates joins of every kind, and horizontal concatenation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from spanmem.errors import Unsupported
from spanmem.polars import dtypes
from spanmem.polars._translation import properties
from spanmem.polars._translation.builder import PlanBuilder, sliced, with_columns
from spanmem.polars.expressions import as_enum
from spanmem.polars.function_names import OPERATORS
from spanmem.query.expr.nodes import Call, ColumnRef, Expr
from spanmem.query.expr.traversal import columns_of, conjunction, conjuncts, substitute
from spanmem.query.functions.registry import call
from spanmem.query.logical import nodes
from spanmem.query.logical.join import LEFT, RIGHT, Join, JoinColumn, JoinSpec, Residual
from spanmem.query.logical.plan import LogicalPlan
from spanmem.table import types

_KINDS = {
    "Inner": "inner",
    "Cross": "inner",
    "IEJoin": "inner",
    "Left": "left",
    "Right": "right",
    "Full": "full",
    "Semi": "semi",
    "Anti": "anti",
}
_WITH_PREDICATE = (["fused_predicate"], ["cross_and_filter"])
_ORDERS = {
    "none": (),
    "left": (LEFT,),
    "right": (RIGHT,),
    "left_right": (LEFT, RIGHT),
    "right_left": (RIGHT, LEFT),
}


def translate_join(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    polars_plan = builder.polars_plan
    kind, nulls_equal, rows, _, coalesces, order = viewed.options
    kind, *details = kind if isinstance(kind, tuple) else (kind,)
    details = [str(detail) for detail in details if detail is not None]
    inequalities = [OPERATORS[detail] for detail in details if detail in OPERATORS]
    is_understood = len(inequalities) == len(details) or details in _WITH_PREDICATE
    if kind not in _KINDS or not is_understood:
        raise Unsupported(f"a join of the kind {' '.join([kind, *details])}")
    if order not in _ORDERS:
        raise Unsupported(f"a join with maintain_order={order!r}")
    has_keys = bool(viewed.left_on) and not inequalities
    if kind in ("Inner", "Left", "Full") and has_keys and polars_plan.validates_a_join:
        raise Unsupported("a join with validate=")
    how = _KINDS[kind]

    keys, key_names, key_dtypes = [], [], []
    sides = (viewed.input_left, viewed.left_on), (viewed.input_right, viewed.right_on)
    for plan, (input_node, own_keys) in zip(inputs, sides, strict=True):
        polars_plan.move_to(input_node)
        keys.append([builder.expression(key.node, plan) for key in own_keys])
        key_names.append([builder.name_of(key) for key in own_keys])
        key_dtypes = [polars_plan.get_dtype(key.node) for key in own_keys if inequalities]
    polars_plan.move_to(node)
    outputs = _outputs(
        inputs, how, key_names if coalesces else [[], []], polars_plan.column_names()
    )

    join = _JoinBuilder(builder, inputs, how, outputs)
    if has_keys:
        join.keys = keys
    else:
        for function, dtype, left, right in zip(inequalities, key_dtypes, *keys, strict=True):
            join.add_inequality(function, dtype, left, right)
    if viewed.predicate is not None:
        join.add_predicate(viewed.predicate.node)
    plan = join.build(nulls_equal and has_keys, _ORDERS[order])

    # Polars may widen keys of differing types, in ways that its plan does not show.
    if coalesces and plan.schema.types != dtypes.to_arrow_schema(polars_plan.schema()).types:
        raise Unsupported("a join that changes the type of a key")
    return sliced(plan, rows)


def _outputs(
    inputs: Sequence[LogicalPlan], how: str, coalesced: Sequence[list[str]], names: list[str]
) -> list[JoinColumn]:
    """Say where each of a join's columns comes from. ``coalesced`` has each side's such keys."""
    left, right = (plan.schema.names for plan in inputs)
    sources: list[tuple[str | None, str | None]]
    if how in ("semi", "anti"):
        sources = [(name, None) for name in left]
    elif how == "right":
        sources = [(name, None) for name in left if name not in coalesced[LEFT]]
        sources += [(None, name) for name in right]
    else:
        partner = dict(zip(*coalesced, strict=True)) if how == "full" else {}
        sources = [(name, partner.get(name)) for name in left]
        sources += [(None, name) for name in right if name not in coalesced[RIGHT]]
    outputs = [JoinColumn(name, pair) for name, pair in zip(names, sources, strict=False)]
    if len(sources) != len(names) or not all(o.name.startswith(o.source) for o in outputs):
        raise Unsupported(f"a join whose columns are {', '.join(names)}")
    return outputs


class _JoinBuilder:
    """Gathers a join's keys and other conditions, and then makes its nodes."""

    def __init__(
        self,
        builder: PlanBuilder,
        inputs: Sequence[LogicalPlan],
        how: str,
        outputs: list[JoinColumn],
    ) -> None:
        self.keys: list[list[Expr]] = [[], []]
        self._builder = builder
        self._sides = list(inputs)
        self._spec = JoinSpec(how, False, ((), ()), tuple(outputs))
        self._conditions: list[Expr] = []
        self._tested = {output.name: output for output in outputs}
        """The columns that a condition may read."""

    def add_inequality(self, function: str, dtype: Any, left: Expr, right: Expr) -> None:
        operands = []
        for side, expr in enumerate((left, right)):
            name = self._builder.new_name("bound")
            self._sides[side] = with_columns(self._sides[side], {name: expr})
            self._tested[name] = _from_side(side, name)
            operand = ColumnRef(name, expr.type)
            operands.append(as_enum(operand, dtype, "strict") if dtype == pl.Enum else operand)
        self._conditions.append(call(function, *operands))

    def add_predicate(self, node: int) -> None:
        """Add a condition on the join's columns. Without keys, its equalities become them."""
        if not self._spec.makes_pairs or any(each.is_shared for each in self._spec.outputs):
            raise Unsupported(f"a {self._spec.how} join with a condition beside its keys")
        pairs = Join(self._sides[LEFT], self._sides[RIGHT], self._spec)
        had_keys = bool(self.keys[LEFT])
        for condition in conjuncts(self._builder.expression(node, pairs)):
            if had_keys or not self._add_as_keys(condition):
                self._conditions.append(condition)

    def _add_as_keys(self, condition: Expr) -> bool:
        """If a condition equates a value of each side, add those as keys and return True."""
        if not (isinstance(condition, Call) and condition.function == "equal"):
            return False
        a, b = condition.arguments
        sides = [{self._tested[name].side for name in columns_of([each])} for each in (a, b)]
        are_apart = sides in ([{LEFT}, {RIGHT}], [{RIGHT}, {LEFT}])
        if not (are_apart and a.type == b.type and types.is_flat(a.type)):
            return False
        for (side,), operand in zip(sides, (a, b), strict=True):
            schema = self._sides[side].schema
            sources = {name: self._tested[name].source for name in columns_of([operand])}
            own = {name: ColumnRef(old, schema.field(old).type) for name, old in sources.items()}
            self.keys[side].append(substitute(operand, own))
        return True

    def build(self, nulls_equal: bool, ordered_sides: Sequence[int]) -> LogicalPlan:
        builder, sides, spec = self._builder, self._sides, self._spec
        for left, right in zip(*self.keys, strict=True):
            if left.type != right.type:
                raise Unsupported(f"a join of a key of {left.type} with one of {right.type}")
        key_names = []
        for side in (LEFT, RIGHT):
            sides[side], names = builder.with_keys(sides[side], self.keys[side])
            key_names.append(names)

        outputs, row_numbers = list(spec.outputs), []
        for side in ordered_sides:
            if side == LEFT or spec.makes_pairs:
                sides[side], name = builder.numbered(sides[side])
                outputs.append(_from_side(side, name))
                row_numbers.append(name)

        predicate = conjunction(self._conditions) if self._conditions else None
        is_filter = spec.how == "inner" and bool(key_names[LEFT])
        residual = None
        if predicate is not None and not is_filter:
            residual = Residual(
                predicate, tuple(map(self._tested.__getitem__, columns_of([predicate])))
            )
        spec = replace(
            spec,
            nulls_equal=nulls_equal,
            keys=tuple(key_names),
            outputs=tuple(outputs),
            residual=residual,
        )
        plan: LogicalPlan = Join(sides[LEFT], sides[RIGHT], spec)
        if predicate is not None and is_filter:
            plan = nodes.Filter(plan, predicate)
        plan = builder.in_order(plan, row_numbers)
        return nodes.select(plan, [output.name for output in self._spec.outputs])


def _from_side(side: int, name: str) -> JoinColumn:
    return JoinColumn(name, (name, None) if side == LEFT else (None, name))


def translate_horizontal_concat(
    builder: PlanBuilder, node: int, viewed: Any, inputs: Sequence[LogicalPlan]
) -> LogicalPlan:
    """Put frames of one row beside each other, or beside every row of one other frame."""
    _, _, broadcasts = viewed.options
    longer = [plan for plan in inputs if properties.row_count(plan) != 1]
    if len(longer) > (1 if broadcasts else 0):
        raise Unsupported("a horizontal concat of frames that may have several rows")
    position = inputs.index(longer[0]) if longer else 0
    plan = inputs[position]
    for other in [*inputs[:position], *inputs[position + 1 :]]:
        plan = builder.broadcast(plan, other)
    return nodes.select(plan, [name for each in inputs for name in each.schema.names])
