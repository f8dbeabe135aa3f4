"""The rows, ids and timing that our stores and WholeGraph share. Every process draws the same."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import device_seconds

ROWS, TRAINED_ROWS, WIDTH, BATCH = 20_000_000, 10_000_000, 128, 1_000_000
ZIPF_EXPONENT = 1.0  # the k-th most popular row is drawn in proportion to k ** -ZIPF_EXPONENT
CACHED_SHARE = 0.2
CACHE_WARMING_BATCHES = 64  # they name about twice as many rows as the cache holds
LEARNING_RATE = 0.01
_UNTIMED, _TIMED = 4, 21
_PRIME = (1 << 24) - 3

Clock = Callable[[Callable[[], object]], float]


def row_numbers(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, device="cuda")


def values(ids: Tensor, width: int) -> Tensor:
    """These rows of the table, in (0, 1) and exact in float32."""
    return ((ids[:, None] * width + row_numbers(0, width)) % _PRIME + 1).float() / (1 << 24)


def fill(shard: Tensor, first_row: int = 0) -> None:
    for number, block in enumerate(shard.split(BATCH)):
        start = first_row + number * BATCH
        block.copy_(values(row_numbers(start, start + len(block)), shard.shape[1]))
    torch.cuda.synchronize()


def _generator(seed: int) -> torch.Generator:
    return torch.Generator("cuda").manual_seed(seed)


def batches(rows: int, zipf: bool = False, count: int = _UNTIMED + _TIMED, seed: int = 1) -> Tensor:
    """Ids, a row a batch. Which rows are popular does not depend on ``seed``."""
    options = {"size": (count, BATCH), "generator": _generator(seed), "device": "cuda"}
    if not zipf:
        return torch.randint(rows, **options)
    # In integers, because a GPU's running sum of floats differs from run to run.
    ends = (row_numbers(1, rows + 1).double() ** -ZIPF_EXPONENT * 2.0**44).long().cumsum(0)
    drawn = (torch.rand(**options, dtype=torch.float64) * ends[-1]).long()
    by_popularity = torch.randperm(rows, generator=_generator(0), device="cuda")
    return by_popularity[torch.searchsorted(ends[:-1], drawn, right=True)]


def warm_cache(gather: Callable[[Tensor], object]) -> None:
    for ids in batches(ROWS, zipf=True, count=CACHE_WARMING_BATCHES, seed=2):
        gather(ids)


def median_seconds(
    call: Callable[[Tensor], object], ids: Tensor, clock: Clock = device_seconds
) -> float:
    return statistics.median([clock(partial(call, batch)) for batch in ids][_UNTIMED:])


def checksum(rows: Tensor) -> int:
    """Of the bits and their places."""
    by_row = (rows.view(torch.int32) * (2 * row_numbers(0, rows.shape[1]) + 1)).sum(1)
    return int((by_row * (2 * row_numbers(0, len(rows)) + 1)).sum())


def time_gather(
    gather: Callable[[Tensor], Tensor], ids: Tensor, clock: Clock = device_seconds
) -> tuple[float, list[int]]:
    """The seconds, and the checksum of the last batch."""
    return median_seconds(gather, ids, clock), [checksum(gather(ids[-1]))]


def time_adam(
    step: Callable[[Tensor, Tensor], object], gather: Callable[[Tensor], Tensor], zipf: bool
) -> tuple[float, list[Any]]:
    """The seconds, and then the weights of a few rows of every batch."""
    ids = batches(TRAINED_ROWS, zipf)
    # Small odd multiples of 1/16 sum exactly in any order. Adam would magnify a rounding near 0.
    halves = torch.randint(-8, 8, (BATCH, WIDTH), generator=_generator(3), device="cuda")
    gradients = (2 * halves + 1) / 16
    seconds = median_seconds(lambda batch: step(batch, gradients), ids)
    return seconds, gather(ids[:, :16].flatten()).flatten().tolist()
