"""The warning of a rank that waits long for ranks which are held up outside spanmem."""

import asyncio
import contextlib
import logging
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.comm.control import communicator, watchdog
from spanmem.streaming import Network

pytestmark = pytest.mark.slow

PERIOD = 0.2


@contextlib.contextmanager
def warnings_after_a_moment(on_warning=lambda: None, period=PERIOD):
    """Gives the list of this rank's warnings."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: (messages.append(record.getMessage()), on_warning())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watchdog, "WARNING_SECONDS", period)
        patch.setattr(watchdog, "ANSWER_SECONDS", period)
        patch.setattr(communicator, "CHECK_SECONDS", PERIOD / 10)
        patch.setattr(logging.getLogger("spanmem"), "handlers", [handler])
        yield messages


def hold_up_the_others(ctx, call, flag):
    """The other ranks make the call only some time after rank 0 has warned."""
    sm.barrier()
    with warnings_after_a_moment(flag.touch) as messages:
        if ctx.rank:
            deadline = time.monotonic() + 20
            while not flag.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(2 * PERIOD)
        call()
    return messages


def shuffle(shuffler):
    with shuffler:
        shuffler.finish()


async def awaited():
    await sm.all_reduce_async(1)


def call_of(ctx, kind):
    if kind == "store":
        tensor = sm.DistTensor(8, "int64", "distributed")
        return lambda: tensor.gather([1])
    if kind == "sample":
        graph = sm.Graph.from_edges([ctx.rank], [0], layout="distributed")
        return lambda: graph.sample([0], [1])
    if kind == "shuffle":
        shuffler = sm.Shuffler(2)
        return lambda: shuffle(shuffler)
    if kind == "prefetch":
        return lambda: ctx.process_group.prefetch.start(sm.barrier, together=True).take()
    return {
        "build": lambda: sm.Graph.from_edges([ctx.rank], [0]).close(),
        "dataset": lambda: sm.from_arrow(pa.table({"a": [ctx.rank]})).collect(),
        "result": lambda: sm.barrier_async().result(),
        "network": lambda: Network().run(),
        "await": lambda: asyncio.run(awaited()),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("store", "in gather("),
        ("sample", "in sample()"),
        ("shuffle", "in Shuffler.finish()"),
        ("prefetch", "in barrier()"),
        ("build", "(Graph.from_edges at "),
        ("dataset", "(Dataset.collect at "),
        ("result", "in barrier()"),
        ("network", "in Network.run()"),
        ("await", "in all_reduce("),
    ],
)
def test_a_long_wait_names_the_call_and_the_rank_once(pair, tmp_path, kind, words):
    def job(ctx):
        return hold_up_the_others(ctx, call_of(ctx, kind), tmp_path / "warned")

    (message,), _ = pair.run(job)
    assert words in message and "rank 0 has waited" in message and "for rank 1 to call" in message
    assert kind == "prefetch" or "test_long_waits.py:" in message


def test_a_lookup_against_torchs_barrier(pair, tmp_path):
    pytest.importorskip("torch")

    def job(ctx):
        import torch
        import torch.distributed as dist

        from spanmem.torch import Embedding

        embedding = Embedding(8, 2, layout="distributed")
        ids = torch.arange(8, device="cpu" if ctx.device == "cpu" else "cuda")
        store = dist.FileStore(str(tmp_path / "store"), 2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", store=store, rank=ctx.rank, world_size=2)
        release = threading.Thread(target=dist.barrier)
        with warnings_after_a_moment(lambda: ctx.rank or release.start()) as messages:
            if ctx.rank:
                dist.barrier()
            with torch.no_grad():
                embedding(ids)
        if not ctx.rank:
            release.join()
        dist.destroy_process_group()
        return messages

    (message,), _ = pair.run(job)
    assert "Embedding.forward at " in message and "for rank 1 to call it" in message


def test_work_that_is_only_slow_is_not_warned_of(pair):
    def job(ctx):
        def slow(table):
            time.sleep(ctx.rank)
            return table

        rows = sm.from_arrow(pa.table({"a": np.arange(4) + 4 * ctx.rank}))
        rows.sort("a").collect()  # so that no kernel is compiled below
        sm.barrier()
        with warnings_after_a_moment(period=0.7) as messages:
            rows.map_batches(slow, schema=rows.schema).sort("a").collect()
            time.sleep(ctx.rank)  # rank 0 works on beside its calls in flight
            pending = sm.barrier_async()
            task = ctx.process_group.prefetch.start(sm.barrier, together=True)
            while not (pending.done() and task.done.is_set()):
                time.sleep(0.01)
        return messages

    assert pair.run(job) == [[], []]
