"""What each rank runs in the test across hosts: ``DEVICE``."""

import sys

import numpy as np
import pytest

import spanmem as sm
from tests.store import test_kv, test_tensor


def tour(ctx):
    with pytest.raises(ValueError, match="needs all ranks on one host"):
        sm.DistTensor(9, "int8", "continuous")
    caches = [None, 0.2, sm.Cache(0.2, scope="host"), sm.Cache(0.2, scope="host", write_back=True)]
    for layout, cache in zip(
        ["auto", "hierarchy", "distributed", "hierarchy"], caches, strict=True
    ):
        with sm.DistTensor((1000, 6), "float32", layout, "cpu", cache) as x:
            assert x.layout == layout.replace("auto", "hierarchy")
            test_tensor.tour(ctx, x)
    with sm.KVStore(3, "int64") as kv:
        test_kv.tour(ctx, kv, 5000)


def crossing(ctx, times, *arguments, **options):
    """Rows that leave their hosts when all ranks ask for all rows, for each row of the tensor."""

    def sent():
        sm.barrier()
        lanes = ctx.stats().sent_bytes_by_lane
        return sum(sm.all_gather(lanes.get("tcp", 0) + lanes.get("nccl", 0)))

    with sm.DistTensor((120, 8192), "int8", *arguments, **options) as x:
        before = sent()
        for _ in range(times):
            x.gather(np.tile(np.arange(120), 2))
        return round((sent() - before) / (120 * 8192))


if __name__ == "__main__":
    with sm.init(device=sys.argv[1], device_memory="512MiB", host_memory="512MiB") as ctx:
        tour(ctx)
        assert crossing(ctx, 1, "distributed") == 2
        assert crossing(ctx, 1, "hierarchy") == 1
        assert crossing(ctx, 3, "distributed", cache=sm.Cache("4MiB", scope="host")) == 1
