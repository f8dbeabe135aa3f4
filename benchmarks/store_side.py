"""Our side of the store cases. Each job gives its seconds and its answer."""

import gc
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import spanmem as sm
from benchmarks import inputs
from benchmarks import store_work as work
from benchmarks.measure import agree, device_seconds
from benchmarks.store_work import BATCH, ROWS, WIDTH

Outcome = tuple[float, list[Any]]


def alone(job: Callable[..., Any], **options: Any) -> Any:
    """Runs it as the only rank, and leaves the card empty."""
    with sm.init(device="cuda") as ctx:
        outcome = job(ctx, **options)
        gc.collect()
    torch.cuda.empty_cache()
    return outcome


def _verified(outcome: Outcome, ids: Tensor, width: int) -> Outcome:
    agree(outcome[1], [work.checksum(work.values(ids[-1], width))])
    return outcome


def gather(_: sm.Context, width: int, layout: str, location: str, check: bool) -> Outcome:
    with sm.DistTensor((ROWS, width), torch.float32, layout=layout, location=location) as x:
        work.fill(x.local())
        ids = work.batches(ROWS)
        return _verified(work.time_gather(partial(x.gather, check=check), ids), ids, width)


def cached(ctx: sm.Context) -> Outcome:
    options = {"layout": "continuous", "location": "cpu", "cache": sm.Cache(work.CACHED_SHARE)}
    with sm.DistTensor((ROWS, WIDTH), torch.float32, **options) as x:
        work.fill(x.local())
        call, ids = partial(x.gather, check=False), work.batches(ROWS, zipf=True)
        work.warm_cache(call)
        outcome = work.time_gather(call, ids)
        print(f"our hit rate, warming included: {ctx.stats().cache_hit_rate}", file=sys.stderr)
        return _verified(outcome, ids, WIDTH)


def shared_gather(ctx: sm.Context) -> Outcome:
    """The ranks split each batch, and the slowest is timed."""

    def clock(action: Callable[[], object]) -> float:
        sm.barrier()
        return max(sm.all_gather(device_seconds(action)))

    with sm.DistTensor((ROWS, WIDTH), torch.float32, layout="distributed", location="cuda") as x:
        work.fill(x.local(), sum(sm.all_gather(len(x.local()))[: ctx.rank]))
        ids = work.batches(ROWS).chunk(ctx.size, 1)[ctx.rank].contiguous()
        torch.cuda.synchronize()
        return _verified(work.time_gather(partial(x.gather, check=False), ids, clock), ids, WIDTH)


def kv_get(_: sm.Context) -> Outcome:
    import cupy

    keys = torch.from_dlpack(inputs.fill_random(cupy.empty(ROWS, "int64"), 0))
    with sm.KVStore(WIDTH, torch.float32, location="cuda") as kv:
        for block in work.row_numbers(0, ROWS).split(BATCH):
            kv.put(keys[block], work.values(block, WIDTH))
        ids = work.batches(ROWS)
        agree(bool(kv.get(keys[ids[0]])[1].all()), True)
        return _verified(work.time_gather(lambda batch: kv.get(batch)[0], keys[ids]), ids, WIDTH)


def adam(_: sm.Context, zipf: bool) -> Outcome:
    from spanmem.torch import Adam, Embedding

    shape = work.TRAINED_ROWS, WIDTH
    with sm.DistTensor(shape, torch.float32, layout="continuous", location="cuda") as x:
        work.fill(x.local())
        embedding = Embedding.from_store(x, check=False)  # the peer checks no ids
        optimizer = Adam(embedding, lr=work.LEARNING_RATE)

        def step(ids: Tensor, gradients: Tensor) -> None:
            embedding.add_gradients(ids, gradients)
            optimizer.step()

        return work.time_adam(step, x.gather, zipf)
