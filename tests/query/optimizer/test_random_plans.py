"""Seeded random plans give the same rows with the optimizer and without it."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.query import actions
from spanmem.query.logical.join import JOIN_TYPES
from spanmem.query.logical.nodes import RowIndex, Slice
from spanmem.query.physical.planner import lower
from tests import plans

NAMES = ["a", "b", "c"]


def table(seed):
    rng = np.random.default_rng(seed)
    return pa.table({n: pa.array(rng.integers(0, 9, 24), mask=rng.random(24) < 0.2) for n in NAMES})


def step(rng, ds, is_ordered, other):
    """Adds a step that gives the same three columns, and says whether its order is set."""
    x, y, z = rng.sample(NAMES, 3)
    n = rng.randrange(9)
    ordered = ds if is_ordered else ds.sort(NAMES)

    def join():
        joined = ds.join(other, x, rng.choice(JOIN_TYPES), nulls_equal=rng.random() < 0.3)
        if y + "_right" in joined.schema.names:
            joined = joined.drop(y).rename({y + "_right": y})
        return joined.select(NAMES)

    def numbered():
        return ordered.with_plan(RowIndex(ordered.drop(x).plan, x)).select(NAMES)

    def sliced():
        offset, length = rng.choice([0, 2, -9]), rng.choice([None, 0, 7, 7])
        return ordered.with_plan(Slice(ordered.plan, offset, length))

    make, has_order = rng.choice(
        [
            (lambda: ds.filter(lambda t: t[x] != n), is_ordered),
            (lambda: ds.filter(lambda t: t[x].is_null() | (t[x] > 1)), is_ordered),
            (lambda: ds.filter(lambda t: (t[x] < 8) & (t[y] != t[z])), is_ordered),
            (lambda: ds.filter(lambda t: (t[x] + t[y] > 3) & (t[z] != n)), is_ordered),
            (lambda: ds.filter(lambda t: t[x].fill_null(0).values != n), is_ordered),
            (lambda: ds.with_columns(**{x: lambda t: t[y] - t[x]}), is_ordered),
            (lambda: ds.with_columns(**{x: lambda t: t[y], z: n}), is_ordered),
            (lambda: ds.rename({x: y, y: x}).select(NAMES), is_ordered),
            (lambda: ds.sort(x, n > 4), is_ordered),
            (lambda: ordered.sort(x).head(n + 8), True),
            (lambda: ordered.distinct(x, "first"), False),
            (lambda: ds.shuffle(x, 3), False),
            (lambda: ds.group_by(x, y).agg(**{z: (z, "sum")}).select(NAMES), False),
            (lambda: sm.concat([ds, other.sort(NAMES)]), is_ordered),
            (lambda: sm.concat([ds, other]), False),
            (join, False),
            (join, False),
            (numbered, True),
            (sliced, True),
        ]
    )
    return make(), has_order


def compare(ctx, path, seeds):
    rows = 0
    for seed in seeds:
        rng = random.Random(seed)
        made = [(plans.share(ctx, table(seed), 7), True), (sm.read_parquet(path), True)]
        rng.shuffle(made)
        for _ in range(rng.randrange(3, 9)):
            made.append(step(rng, *made[-1], rng.choice(made)[0]))
        ds, is_ordered = made[-1]
        ds = ds.select(rng.sample(NAMES, rng.randrange(1, 4)))
        found, wanted = ds.collect(), actions.collect(ctx, lower(ctx, ds.plan), None)
        arranged = plans.rows if is_ordered else lambda t: sorted(plans.rows(t), key=repr)
        assert arranged(found) == arranged(wanted), f"seed {seed}:\n{ds.explain()}"
        assert found.schema == wanted.schema and ds.count() == len(wanted), f"seed {seed}"
        rows += len(wanted)
    return rows


@pytest.mark.parametrize(("ranks", "seeds"), [(1, range(60)), (2, range(60, 80))])
def test_random_plans(sessions, device, tmp_path, ranks, seeds):
    pq.write_table(table(1000), tmp_path / "f.parquet", row_group_size=5)
    rows = sessions(device, ranks).run(compare, tmp_path / "f.parquet", seeds)[0]
    assert rows > 5 * len(seeds)
