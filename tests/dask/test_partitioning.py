"""The two ways in which a shuffle's columns go through the partition kernel."""

import numpy as np
import pyarrow as pa
import pytest

from spanmem.dask._shuffle import partitioning


@pytest.mark.parametrize("starts", [range(7), range(0, 7, 3)])
def test_the_path_of_a_gpu_packs_what_that_of_a_cpu_does(ctx, starts):
    """The path of a GPU runs on either device, since it only uses the table operators."""
    numbers = np.random.default_rng(0).integers(100, size=1000)
    columns = [numbers, np.arange(1000, dtype=np.float32), numbers.astype(np.int8)]
    keys = [pa.array(numbers), pa.array((numbers % 3).astype(str))]
    route = partitioning.route_for(7, starts)
    wanted = partitioning._partition_on_cpu(columns, keys, route)
    found = partitioning._partition_on_gpu(ctx.runtime, columns, keys, route)
    assert sum(slot.rows for slot in found) == 1000
    assert [slot.data.tobytes() for slot in found] == [slot.data.tobytes() for slot in wanted]
