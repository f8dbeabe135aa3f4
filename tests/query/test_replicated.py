"""What the ranks give to ``from_arrow``: shares of a table, or copies of one."""

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.query.physical.scans import arrow as arrow_scan
from spanmem.table.ops.checksum import checksum
from tests import oracle, plans, samples

LOOKUP = pa.table({"k": [1, 2, 3], "name": ["a", "b", "c"]})


def test_a_lookup_table_on_every_rank_counts_once_or_is_refused(session, tmp_path):
    def job(ctx):
        keys = plans.share(ctx, LOOKUP.select(["k"]))
        if ctx.size > 1:
            joined = keys.join(sm.from_arrow(LOOKUP), "k")
            actions = [joined.count, joined.collect, joined.persist, joined.iter_batches]
            for action in [*actions, lambda: joined.write_parquet(tmp_path / "out")]:
                with pytest.raises(ValueError, match=r"same 3 rows.*=True.*=False"):
                    action()
        lookups = (sm.from_arrow(LOOKUP, replicated=flag) for flag in (True, False))
        return [keys.join(lookup, "k").sort("k").collect() for lookup in lookups]

    for once, on_each_rank in session.run(job):
        assert once == LOOKUP
        assert on_each_rank == LOOKUP.take(np.repeat([0, 1, 2], session.size))
    assert not list(tmp_path.iterdir())


def test_a_replicated_table_keeps_its_order_however_each_rank_cuts_it(session):
    table = samples.table(0, samples.FLAT + samples.NESTED, 50)

    def job(ctx):
        with plans.cramped(ctx, 1 << 12 if ctx.rank else None):
            ds = sm.from_arrow(table.to_batches(7 + ctx.rank), replicated=True)
        return ds.collect(root=0), sum(map(len, ds.iter_batches()))

    found, counts = zip(*session.run(job), strict=True)
    assert oracle.rows_of(found[0]) == oracle.rows_of(table)
    assert sum(counts) == 50 and max(counts) - min(counts) <= 1


def test_shares_that_differ_in_one_value_are_shares_and_no_copies(pair):
    long = np.arange(arrow_scan._SAMPLE_ROWS + 10)
    pairs = [
        (long, np.r_[long[:-1], -1]),
        ([1, None], [1, 0]),
        (["ab", "c"], ["a", "bc"]),
        ([[1], [2, 3]], [[1, 2], [3]]),
        ([[1, 2]], [[2, 1]]),
        ([[], None], [None, []]),
        ([{"a": 1, "b": 2}], [{"a": 2, "b": 1}]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode()),
        ([1], [1, 1]),
    ]

    def job(ctx):
        for both in pairs:
            table = {"x": both[ctx.rank]}
            assert sm.from_arrow(table).count() == sum(map(len, both))
            with pytest.raises(ValueError, match=r"replicated=True for x, but ranks? 0"):
                sm.from_arrow(table, replicated=True).count()
            with pytest.raises(ValueError, match="the same"):
                sm.from_arrow({"x": both[0]}).count()

    pair.run(job)


def test_copies_in_another_order_are_not_taken_for_shares(pair):
    def job(ctx):
        table = LOOKUP.take([2, 0, 1]) if ctx.rank else LOOKUP
        with pytest.raises(ValueError, match="the same 3 rows"):
            sm.from_arrow(table).count()
        with pytest.raises(ValueError, match="different order"):
            sm.from_arrow(table, replicated=True).count()

    pair.run(job)


def test_from_arrow_waits_for_no_rank_and_empty_shares_are_fine(pair):
    def job(ctx):
        if ctx.rank:
            sm.from_arrow(LOOKUP), sm.from_arrow(LOOKUP, replicated=True)
        with pytest.raises(ValueError, match="replicated rows"):
            sm.from_arrow(LOOKUP, replicated=ctx.rank == 0).count()
        with pytest.raises(TypeError, match="True, False or None"):
            sm.from_arrow(LOOKUP, replicated="no")
        return [sm.from_arrow(LOOKUP[:0], replicated=flag).count() for flag in (None, True, False)]

    assert pair.run(job) == [[0, 0, 0]] * 2


def test_large_shares_are_told_apart_by_their_first_rows_and_only_once(pair):
    def job(ctx):
        hashed = []

        def counting(frames, **options):
            frames = list(frames)
            hashed.append(sum(frame.rows for frame in frames))
            return checksum(frames, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arrow_scan, "checksum", counting)
            even = sm.from_arrow({"x": np.arange(1_000_000) + ctx.rank})
            uneven = sm.from_arrow({"x": np.arange(1000 + ctx.rank)})
            assert [even.count(), even.count(), uneven.count()] == [2_000_000, 2_000_000, 2001]
        return hashed

    assert pair.run(job) == [[arrow_scan._SAMPLE_ROWS]] * 2
