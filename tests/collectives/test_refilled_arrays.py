"""What was sent keeps its values when the caller fills the same array again."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem import streaming


def refilled(ctx, wrap, rows=5):
    """Yield views of one array, which holds 0, then 1 and then 2."""
    on_gpu = ctx.device == "cuda" and wrap is as_table
    array = (ctx.runtime.gpu.cupy if on_gpu else np).zeros(rows, "int64")
    for value in range(3):
        array[:] = value
        yield wrap(array)


def as_table(array):
    return sm.Table.from_arrow({"x": array})


def firsts(values):
    return [pa.table(value)["x"][0].as_py() for value in values]


def test_tables_that_a_rank_sends_to_itself_too(pair):
    def job(ctx):
        gathered, traded = [], []
        with sm.AllGather() as gathering:
            for table in refilled(ctx, as_table):
                sm.send(table, ctx.rank)
                gathering.insert(table)
                gathered.append(sm.all_gather(table)[ctx.rank])
                traded.append(sm.all_to_all({ctx.rank: table})[ctx.rank])
            gathering.finish()
            inserted = [table for source, table in gathering if source == ctx.rank]
        received = [sm.recv(ctx.rank) for _ in range(3)]
        return [firsts(each) for each in (received, inserted, gathered, traded)]

    assert pair.run(job) == [[[0, 1, 2]] * 4] * 2


@pytest.mark.parametrize("rows", [5, 100_000])
@pytest.mark.parametrize(
    "wrap",
    [
        as_table,
        lambda array: pa.table({"x": array}),
        lambda array: pa.record_batch({"x": array}),
        lambda array: {"x": pa.array(array)},
        lambda array: pd.DataFrame({"x": array}, copy=False),
    ],
    ids=["spanmem", "arrow table", "record batch", "arrow array", "pandas"],
)
def test_messages_that_wait_in_a_channel(ctx, wrap, rows):
    async def produce(ctx, sink):
        for value in refilled(ctx, wrap, rows):
            await sink.send(value)

    async def consume(ctx, source):
        return [value async for value in source]

    sink, source = streaming.channel(capacity=None)
    network = streaming.Network()
    network.add(produce, sink)
    network.add(consume, source)
    assert firsts(network.run()[1]) == [0, 1, 2]
