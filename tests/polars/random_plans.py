"""Seeded random queries, each with whether Polars promises the order of its rows."""

import datetime
import random
from dataclasses import dataclass
from decimal import Decimal

import polars as pl

NAN, INF = float("nan"), float("inf")
VALUES = {
    pl.Int8(): [-128, -1, 0, 1, 127],
    pl.Int32(): [-(2**31), -3, 0, 2, 5, 2**31 - 1],
    pl.Int64(): [-7, 0, 1, 2, 3, 4, 2**40],
    pl.UInt64(): [0, 1, 2, 2**64 - 1],
    pl.Float32(): [-1.5, 0.0, 2.0, NAN],
    pl.Float64(): [-INF, -2.25, 0.0, 1.0, 8.5, NAN],
    pl.Boolean(): [False, True],
    pl.String(): ["", "a", "B", "é", "a text that is longer than a view"],
    pl.Date(): [datetime.date(1960, 1, 1), datetime.date(2024, 2, 29), datetime.date(2024, 3, 2)],
    pl.Datetime("ms", "UTC"): [datetime.datetime(2020, 1, day) for day in (1, 2, 9)],
    pl.Duration("us"): [datetime.timedelta(seconds=seconds) for seconds in (-3, 0, 60)],
    pl.Decimal(9, 2): [Decimal("-1.25"), Decimal(0), Decimal("3.10"), Decimal(70000)],
    pl.Categorical(): ["pear", "apple", "fig"],
    pl.Enum(["low", "medium", "high"]): ["high", "low", "medium"],
}
ORDERS = ["none", "left", "right", "left_right", "right_left"]


@dataclass(frozen=True)
class Plan:
    lf: pl.LazyFrame
    is_ordered: bool

    @property
    def schema(self):
        return self.lf.collect_schema()


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtypes = self.random.sample(list(VALUES), 4)
        self.names = (f"c{number}" for number in range(10_000))

    def plan(self):
        plan = self.table()
        steps = [
            *(self.filter, self.with_scalars, self.group_by, self.group_by, self.join, self.join),
            *(self.sort, self.slice, self.unique, self.row_index, self.concat, self.join_where),
        ]
        for _ in range(self.random.randint(1, 4)):
            plan = self.random.choice(steps)(plan)
        return self.reduce(plan) if self.flip(0.15) else plan

    def flip(self, chance=0.5):
        return self.random.random() < chance

    def table(self, dtypes=None):
        rows = self.random.choice([0, 1, 2, 9, 9, 30, 30])
        columns = []
        for dtype in dtypes or self.dtypes:
            nulls = self.random.choice([0, 0.2, 0.2, 0.2, 1])
            values = [self.random.choice(VALUES.get(dtype, [None])) for _ in range(rows)]
            values = [None if self.flip(nulls) else value for value in values]
            columns.append(pl.Series(next(self.names), values, dtype))
        return Plan(pl.LazyFrame(columns), True)

    def some_columns(self, plan, most=2):
        names = plan.schema.names()
        return self.random.sample(names, self.random.randint(1, min(most, len(names))))

    def column(self, plan):
        return self.random.choice(list(plan.schema.items()))

    def predicate(self, plan):
        name, dtype = self.column(plan)
        if dtype not in VALUES or self.flip(0.2):
            return pl.col(name).is_not_null()
        value = pl.lit(pl.Series([self.random.choice(VALUES[dtype])], dtype=dtype)).first()
        if self.flip(0.3):
            value = pl.col(name).max()
        return pl.col(name).__getattribute__(self.random.choice(["le", "gt", "ne"]))(value)

    def aggregate(self, plan):
        name, dtype = self.column(plan)
        values = pl.col(name)
        if self.flip(0.2) and not isinstance(dtype, pl.Enum):
            values = values.filter(self.predicate(plan))
        if self.flip(0.2):
            values = values.drop_nans() if dtype.is_float() else values.drop_nulls()
        choices = [pl.len(), values.len(), values.count(), values.null_count(), values.n_unique()]
        choices += [values.min(), values.max(), values.has_nulls()]
        if dtype.is_numeric() or dtype in (pl.Boolean, pl.Duration):
            choices += [values.sum()] * 3
        if dtype in (pl.Int8, pl.Float32, pl.Float64, pl.Decimal(9, 2), pl.Boolean):
            choices += [values.mean(), values.std(), values.var(ddof=0)]
        if dtype.is_float():
            choices += [values.nan_min(), values.nan_max()]
        if dtype == pl.Boolean:
            choices += [values.any(), values.all(), values.any(ignore_nulls=False)]
            choices += [values.all(ignore_nulls=False)]
        chosen = self.random.choice(choices)
        if plan.lf.select(chosen).collect_schema().dtypes()[0].is_float():
            chosen = chosen.cast(pl.Float64).round_sig_figs(3)  # It may become a key.
        return chosen.alias(next(self.names))

    def in_order(self, plan):
        return plan if plan.is_ordered else Plan(plan.lf.sort(plan.schema.names()), True)

    def filter(self, plan):
        return Plan(plan.lf.filter(self.predicate(plan)), plan.is_ordered)

    def with_scalars(self, plan):
        return Plan(plan.lf.with_columns(self.aggregate(plan)), plan.is_ordered)

    def reduce(self, plan):
        return Plan(plan.lf.select(self.aggregate(plan) for _ in range(3)), True)

    def group_by(self, plan):
        keeps_order = plan.is_ordered and self.flip()
        keys = [pl.col(name) for name in self.some_columns(plan)]
        if self.flip(0.2):
            keys.append(self.predicate(plan).alias(next(self.names)))
        groups = plan.lf.group_by(keys, maintain_order=keeps_order)
        return Plan(groups.agg(self.aggregate(plan) for _ in range(3)), keeps_order)

    def sort(self, plan):
        keys = self.some_columns(plan, 3)
        options = {name: [self.flip() for _ in keys] for name in ("descending", "nulls_last")}
        return Plan(self.in_order(plan).lf.sort(keys, maintain_order=True, **options), True)

    def slice(self, plan):
        offset = self.random.choice([0, 0, 1, 5, 100, -1, -4, -100])
        length = self.random.choice([0, 1, 3, 20, None])
        return Plan(self.in_order(plan).lf.slice(offset, length), True)

    def unique(self, plan):
        if self.flip(0.2):
            return Plan(plan.lf.unique(), False)
        keep, keeps_order = self.random.choice(["first", "last", "none"]), self.flip()
        keys = self.some_columns(plan)
        lf = self.in_order(plan).lf.unique(keys, keep=keep, maintain_order=keeps_order)
        return Plan(lf, keeps_order)

    def row_index(self, plan):
        return Plan(self.in_order(plan).lf.with_row_index(next(self.names), 7), True)

    def concat(self, plan):
        other = self.table(plan.schema.dtypes())
        renamed = other.lf.rename(dict(zip(other.schema, plan.schema, strict=True)))
        return Plan(pl.concat([plan.lf, renamed, self.filter(plan).lf]), plan.is_ordered)

    def join(self, plan):
        how = self.random.choice(["inner", "left", "right", "full", "semi", "anti", "cross"])
        order = self.random.choice(ORDERS)
        other = self.filter(plan) if self.flip(0.3) else self.table(plan.schema.dtypes()[:4])
        options = {"how": how, "maintain_order": order, "suffix": "_" + next(self.names)}
        if how == "cross":
            other = Plan(self.in_order(other).lf.head(3), True)
        else:
            count = min(len(plan.schema), len(other.schema))
            keys = self.random.sample(range(count), min(self.random.randint(1, 2), count))
            options["left_on"] = [plan.schema.names()[key] for key in keys]
            options["right_on"] = [other.schema.names()[key] for key in keys]
            options["nulls_equal"] = self.flip()
            options["coalesce"] = self.random.choice([None, True, False])
        is_total = "_" in order and other.is_ordered
        if how in ("semi", "anti"):
            is_total = order.startswith("left")
        return Plan(plan.lf.join(other.lf, **options), plan.is_ordered and is_total)

    def join_where(self, plan):
        other = self.table(plan.schema.dtypes()[:2])
        conditions = [
            getattr(pl.col(left), self.random.choice(["lt", "ge", "ne", "eq"]))(pl.col(right))
            for left, right in zip(plan.schema, other.schema, strict=False)
        ]
        return Plan(plan.lf.join_where(other.lf, conditions[: self.random.randint(1, 2)]), False)
