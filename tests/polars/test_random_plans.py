"""Random plans give what Polars gives, over many types, nulls, NaN and empty inputs."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import spanmem as sm
from tests.plans import cramped
from tests.polars.random_plans import Generator


def check(seed, engine):
    plan = Generator(seed).plan()
    found, wanted = plan.lf.collect(engine=engine), plan.lf.collect(engine=pl.InMemoryEngine())
    try:
        assert_frame_equal(found, wanted, check_row_order=plan.is_ordered)
    except AssertionError as error:
        error.add_note(f"seed {seed}:\n{plan.lf.explain()}")
        raise


def test_on_one_rank(local):
    for seed in range(70):
        check(seed, local)


def test_on_three_ranks(sessions, device):
    with sm.polars.Engine(session=sessions(device, 3), fallback=False) as engine:
        for seed in range(100, 115):
            check(seed, engine)


def test_in_tiny_batches(ctx):
    with cramped(ctx, 2048), sm.polars.Engine(fallback=False) as engine:
        for seed in range(200, 215):
            check(seed, engine)


@pytest.mark.exhaustive
def test_many(engine):
    for seed in range(1000, 2500):
        check(seed, engine)
