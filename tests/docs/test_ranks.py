"""The pages on ranks, collectives, streaming and memory."""

import socket
from pathlib import Path

import numpy as np
import pytest

import spanmem as sm
from spanmem import streaming
from tests.docs.snippet import shows
from tests.workers import needs


def tables():
    return [sm.Table.from_arrow({"key": range(rows)}) for rows in (2, 3)]


@pytest.mark.exhaustive
@shows("ranks.md", "session.run(query, 42)")
def test_three_ways_to_start(snippet):
    def job(ctx, number):
        return ctx.rank + number

    def query(ctx, number):
        Path("answer").write_text(f"{ctx.state['word']} {number}")

    given = {"args": [5], "settings": {"ranks": 1, "device_memory": "64MiB"}}
    names = snippet.run(job=job, load=lambda ctx: ctx.state.update(word="is"), query=query, **given)
    assert (names.results, Path("answer").read_text(), names.ctx.size) == ([5], "is 42", 1)


@shows("ranks.md", "spanmem run -n 4")
def test_spanmem_run(snippet):
    Path("train.py").write_text(
        "import os, sys\nos.mkdir(os.environ['RANK'] + ''.join(sys.argv[1:]))"
    )
    snippet.shell()
    assert sorted(map(str, Path().glob("*epochs*"))) == [f"{rank}--epochs3" for rank in range(4)]


@shows("ranks.md", "all_reduce_async(gradients)")
def test_calls_in_flight(snippet, pair):
    def job(ctx):
        total = snippet.run(gradients=np.ones(2), header=ctx.rank).shown[-1]
        return total.tolist(), [sm.recv(rank) for rank in range(2) if ctx.rank == 0]

    assert pair.run(job) == [([2, 2], [0, 1]), ([2, 2], [])]


@shows("ranks.md", "sm.AllGather(")
def test_gathering_more_than_fits(snippet, pair):
    def job(ctx):
        return (
            snippet.swap({"...": "got.append((source, len(table)))"})
            .run(tables=tables(), got=[])
            .got
        )

    assert pair.run(job) == [[(0, 2), (0, 3), (1, 2), (1, 3)]] * 2


@shows("ranks.md", "ctx.split(")
def test_a_split_context(snippet, pair):
    assert pair.run(lambda ctx: snippet.run(ctx=ctx, socket=socket, x=ctx.rank + 1).total) == [3, 3]


@shows("streaming.md", "streaming.Network()")
def test_a_network(snippet, pair):
    assert pair.run(lambda ctx: snippet.run(tables=tables()).rows) == [10, 10]


def in_an_actor(snippet, **names):
    async def actor(ctx):
        return await snippet.run_async(streaming=streaming, ctx=ctx, **names)

    network = streaming.Network()
    network.add(actor)
    return network.run()[0]


@shows("streaming.md", "open_async")
def test_a_shuffle_in_an_actor(snippet, pair):
    count = (
        "finish_async()\n    rows = sum(len(t) for p in s.local_partitions for t in s.extract(p))"
    )
    counting = snippet.swap({"finish_async()": count})
    assert sum(pair.run(lambda ctx: in_an_actor(counting, table=tables()[1]).rows)) == 6


@shows("streaming.md", "streaming.reserve(")
def test_waiting_for_memory(snippet, ctx):
    with pytest.raises(sm.OutOfMemory, match="2 GiB"):
        in_an_actor(snippet, table=tables()[0])
    assert in_an_actor(snippet.swap({"2GiB": "2MiB", "...": "held = 1"}), table=tables()[0]).held


@needs("torch")
@shows("memory.md", "ctx.memory.reserve(")
def test_a_reservation(snippet, ctx, device):
    import torch

    small = snippet.swap({"1GiB": "1MiB", "8192": 8, '"cuda"': repr(device)})
    assert small.run(ctx=ctx, torch=torch).model.weight.device.type == device
