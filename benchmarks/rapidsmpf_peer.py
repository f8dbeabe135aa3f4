"""The spilling shuffle on RapidsMPF, in a process of its own. Prints its figures as JSON.

It is given each chunk already cut into partitions, so it moves the same bytes and hashes nothing.
"""

import json
import sys
import time

import cupy
import numpy as np
import rmm
from rapidsmpf.communicator.single import new_communicator
from rapidsmpf.config import Options
from rapidsmpf.memory.buffer import MemoryType
from rapidsmpf.memory.buffer_resource import BufferResource
from rapidsmpf.memory.packed_data import PackedData
from rapidsmpf.memory.pinned_memory_resource import PinnedPoolProperties
from rapidsmpf.memory.spill import unspill_partitions
from rapidsmpf.progress_thread import ProgressThread
from rapidsmpf.shuffler import Shuffler
from rmm.pylibrmm.stream import DEFAULT_STREAM

from benchmarks import inputs
from benchmarks.gpu_shuffle import BUDGET, CHUNK_BYTES, CHUNKS, PARTITIONS
from benchmarks.measure import agree, device_seconds, median_of

PART_BYTES = CHUNK_BYTES // PARTITIONS


def make_part(resource: BufferResource, number: int) -> PackedData:
    buffer = rmm.DeviceBuffer(size=PART_BYTES, stream=DEFAULT_STREAM, mr=resource.device_mr)
    inputs.fill_random(cupy.asarray(buffer).view("int64"), number * PART_BYTES // 8)
    return PackedData.from_device_buffer(buffer, b"part", DEFAULT_STREAM, resource)


def expected_part(number: int) -> cupy.ndarray:
    return inputs.fill_random(cupy.empty(PART_BYTES // 8, "int64"), number * PART_BYTES // 8)


def shuffle(comm: object, resource: BufferResource, check: bool = False) -> None:
    shuffler = Shuffler(comm, 0, PARTITIONS, resource)
    for chunk in range(CHUNKS):
        resource.reserve_device_memory_and_spill(CHUNK_BYTES, allow_overbooking=True)
        parts = {p: make_part(resource, chunk * PARTITIONS + p) for p in range(PARTITIONS)}
        shuffler.insert_chunks(parts)
    shuffler.insert_finished()
    shuffler.wait()
    for partition in shuffler.local_partitions():
        parts = unspill_partitions(shuffler.extract(partition), br=resource, allow_overbooking=True)
        agree(len(parts), CHUNKS)
        if check and partition % 8 == 0:  # its only way to read a part back is slow
            (first,) = np.frombuffer(data := parts[0].to_host_bytes(), np.int64, 1)
            sent = (expected_part(chunk * PARTITIONS + partition) for chunk in range(CHUNKS))
            agree([part.tobytes() == data for part in sent if part[0] == first], [True])
    shuffler.shutdown()


def main(pool: str) -> None:
    inputs.fill_random(cupy.empty(8, "int64"), 0)
    comm = new_communicator(Options(), ProgressThread())
    start = time.perf_counter()
    pinned = PinnedPoolProperties(CHUNKS * CHUNK_BYTES) if pool == "pinned" else None
    resource = BufferResource(
        rmm.mr.CudaAsyncMemoryResource(),
        pinned_pool_properties=pinned,
        memory_limits={MemoryType.DEVICE: BUDGET},
    )

    def timed() -> float:
        return device_seconds(lambda: shuffle(comm, resource))

    timed()
    cold = time.perf_counter() - start
    warm = median_of(7 if pinned else 3, timed)
    shuffle(comm, resource, check=True)
    print(json.dumps({"cold": cold, "warm": warm}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
