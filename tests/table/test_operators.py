"""The local operators, called directly, at sizes that reach each path of their kernels."""

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.query.physical.batches import table_of
from spanmem.table.kernels import hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.hashtable import bloom
from spanmem.table.kernels.sort import locate, sort_order
from spanmem.table.kernels.take import TakeTooLarge
from spanmem.table.ops.concat import concatenate
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import RecordBatch
from tests import oracle, samples

kernels = pytest.mark.kernels


def batch_of(data):
    table = sm.Table.from_arrow(data)
    return concatenate(
        table.record_batches() or [RecordBatch.empty(table.runtime, table.schema.types)]
    )


def flat(values):
    return batch_of({"v": values}).column(0)


def arrow(ctx, part):
    batch = RecordBatch.from_columns(ctx.runtime, part.rows, [part])
    return table_of(pa.schema({"v": batch.layout.types[0]}), [batch], ctx.runtime).to_arrow()["v"]


def numbers(ctx, part):
    return arrow(ctx, part).to_numpy()


@pytest.mark.slow
@kernels
@pytest.mark.parametrize("types", [samples.FLAT, samples.NESTED], ids=["flat", "nested"])
def test_take_filter_and_merge_of_every_type(ctx, types):
    chunks = [samples.table(seed, types, rows) for seed, rows in enumerate((1500, 3, 2800))]
    schema, rows = chunks[0].schema, oracle.rows_of(pa.concat_tables(chunks))
    whole, rng = concatenate([batch_of(chunk) for chunk in chunks]), np.random.default_rng(0)
    picked, flags = rng.integers(0, len(rows), 4200, np.int32), samples.array(rng, pa.bool_(), 4303)
    for found, wanted in [
        (whole.take(flat(picked)), picked),
        (whole.filter(flat(flags)), np.flatnonzero(flags.fill_null(False))),
        (whole.slice(1490, 20), range(1490, 1510)),
        (whole.take(flat(picked[:0])), []),
    ]:
        table = table_of(schema, [found], ctx.runtime).to_arrow()
        table.validate(full=True)
        assert oracle.rows_of(table) == [rows[i] for i in wanted]


@kernels
def test_take_keeps_to_its_limit(ctx):
    batch = batch_of({"text": ["x" * 100_000, "y"]})
    with pytest.raises(TakeTooLarge):
        batch.take(flat(np.zeros(100, np.int32)), max_bytes=1 << 20)
    assert (
        arrow(ctx, batch.take(flat(np.zeros(1, np.int32)), max_bytes=1))[0].as_py() == "x" * 100_000
    )


@kernels
def test_dictionaries_that_outgrow_their_codes_are_an_error(ctx):
    codes = pa.array(range(100), pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(codes, pa.array(range(n, n + 100))) for n in (0, 50)]
    with pytest.raises(OverflowError, match="150 entries"):
        concatenate([batch_of({"d": chunk}) for chunk in chunks])


def skewed(rng, rows):
    """So that a sample sees far fewer keys than there are."""
    return np.where(rng.random(rows) < 0.9, 0, rng.integers(-(2**63), 2**63, rows))


@pytest.mark.parametrize(
    ("rows", "groups"),
    [
        *(pytest.param(20_000, groups, marks=kernels) for groups in (1, 3, 700, 9000)),
        *((1_100_000, groups) for groups in (3, 5000, 400_000, "skewed")),  # enough to be sampled
    ],
)
@pytest.mark.parametrize("paired", [False, True], ids=["lone", "paired"])
def test_grouping(ctx, rows, groups, paired):
    runtime, rng = ctx.runtime, np.random.default_rng(0)
    keys = skewed(rng, rows) if groups == "skewed" else rng.integers(0, groups, rows)
    parts = [flat(keys >> 1), flat((keys & 1).astype(np.int8))] if paired else [flat(keys)]
    table = hashtable.group(runtime, parts)
    found, firsts = numbers(ctx, table.group_ids), numbers(ctx, table.first_rows)
    assert table.count == len(np.unique(keys))
    assert (keys[firsts[found]] == keys).all()

    def reduced(reduction, values=None):
        return arrow(ctx, reduce(runtime, rows, table.group_ids, table.count, reduction, values))

    values = rng.integers(-(2**40), 2**40, rows)
    sums, least = np.zeros(table.count, np.int64), np.full(table.count, 2**62)
    np.add.at(sums, found, values)
    np.minimum.at(least, found, values)
    wide = flat(pa.array(values).cast(pa.decimal128(38, 0)))
    assert (reduced(ReductionKind.COUNT).to_numpy() == np.bincount(found)).all()
    assert (reduced(ReductionKind.SUM, flat(values)).cast("int64").to_numpy() == sums).all()
    assert (reduced(ReductionKind.SUM, wide).cast("int64").to_numpy() == sums).all()
    assert (reduced(ReductionKind.SUM, flat(values / 4)).to_numpy() == sums / 4).all()
    assert (values[reduced(ReductionKind.LEAST_ROW, wide).to_numpy()] == least).all()
    assert (
        reduced(ReductionKind.FIRST_ROW).to_numpy() == np.unique(found, return_index=True)[1]
    ).all()


def test_more_groups_than_the_cache_holds(ctx):
    rows = 2_000_000
    order = np.random.default_rng(0).permutation(rows)
    groups = flat(order.astype(np.int32))
    sums = reduce(ctx.runtime, rows, groups, rows, ReductionKind.SUM, flat(order - 5))
    assert (arrow(ctx, sums).cast("int64").to_numpy() == np.arange(rows) - 5).all()


@kernels
@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("type", [pa.int64(), pa.float32(), pa.string()], ids=str)
def test_join_pairs(ctx, repeats, type):
    rng = np.random.default_rng(0)
    stored, wanted = (
        rng.permutation(np.arange(9000).repeat(repeats)),
        rng.integers(0, 12_000, 20_000),
    )
    index = JoinHashTable(ctx.runtime, [flat(pa.array(stored).cast(type))], False)
    found = index.find([flat(pa.array(wanted).cast(type))])
    pairs = [[numbers(ctx, side) for side in pair] for pair in index.pairs(found, 10_000)]
    probes, matches = np.concatenate(pairs, axis=1)
    assert (probes == np.flatnonzero(wanted < 9000).repeat(repeats)).all()
    assert (wanted[probes] == stored[matches]).all()
    assert len(set(zip(probes, matches, strict=True))) == len(probes)
    marks = flat(np.isin(np.arange(len(stored)), numbers(ctx, found)).astype(np.uint8))
    assert (numbers(ctx, index.marked_rows(marks)) == np.isin(stored, wanted)).all()


@kernels
def test_a_bloom_filter_passes_its_keys_and_few_others(ctx):
    runtime, words = ctx.runtime, bloom.empty(ctx.runtime, 2500)
    bloom.add(runtime, words, [flat(np.arange(10_000, dtype=np.int32))])
    passed = numbers(
        ctx, bloom.may_have(runtime, runtime.memory.borrow(words), [flat(np.arange(60_000))])
    )
    assert passed[:10_000].all()
    assert passed[10_000:].mean() < 0.02


@kernels
@pytest.mark.parametrize("rows", [0, 700, 9000])
@pytest.mark.parametrize("sign", [1, -1])
def test_sort_of_every_ordered_type(ctx, rows, sign):
    rng = np.random.default_rng(0)
    arrays = [samples.array(rng, t, rows) for t in samples.FLAT if not pa.types.is_interval(t)]
    endings = rng.choice(["", "\0", "é", "a"], (rows, 2))
    arrays += [pa.array([n * "x" + a + b for a, b in endings], pa.string()) for n in (7, 70)]
    minor = rng.integers(-2, 2, rows)
    for array in arrays:
        keys, signs = [flat(array), flat(minor)], [sign, -sign]
        values = [v.encode() if isinstance(v, str) else v for v in array.to_pylist()]
        order = sorted(range(rows), key=lambda row: -sign * minor[row])
        there = [row for row in order if values[row] is not None]
        rank = [(True, 0) if v != v else (False, v) for v in values]
        wanted = sorted(there, key=rank.__getitem__, reverse=sign < 0)
        wanted += [row for row in order if values[row] is None]
        assert numbers(ctx, sort_order(ctx.runtime, keys, signs)).tolist() == wanted, array.type


@kernels
def test_locate(ctx):
    keys, bounds = [flat(pa.array([9, 7, 5, 3, 1, None]))], [flat(np.array([7, 3, 3]))]
    assert numbers(ctx, locate(ctx.runtime, keys, bounds, [-1])).tolist() == [0, 0, 1, 1, 3, 3]
    with_ties = locate(ctx.runtime, keys, bounds, [-1], ties=True)
    assert numbers(ctx, with_ties).tolist() == [0, 1, 2, 3, 6, 6]
