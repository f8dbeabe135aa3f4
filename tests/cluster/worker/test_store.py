"""The store alone, in this process."""

import dataclasses
import gc
import resource
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed.protocol import deserialize, serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from spanmem.cluster.worker import serialisers
from spanmem.cluster.worker.store import ResultStore, sending
from spanmem.memory.buffer import Tier
from spanmem.memory.cupy_allocator import caching_allocator
from tests import samples, watch
from tests.workers import MiB, is_numbers, numbers, xp


@pytest.fixture
def store(tight):
    runtime, made = tight.runtime, ResultStore(tight.runtime, None)
    serialisers.register()
    if runtime.gpu:
        runtime.gpu.cupy.cuda.set_allocator(caching_allocator(runtime.memory))
    yield made
    made.clear()
    made.close()
    if runtime.gpu:
        runtime.gpu.cupy.cuda.set_allocator(runtime.gpu.cupy.get_default_memory_pool().malloc)


def push_down(store, tiers=(Tier.DEVICE, Tier.HOST)):
    for tier in tiers:
        while tier in store.runtime.memory.pools and store.runtime.memory.evict_one(tier):
            pass
    store.runtime.memory.trim()


def through_disk(store, value):
    store["key"] = value
    del value
    push_down(store)
    assert store.disk == {"key"}
    return store["key"]


def sent(store, key, for_a_worker=False):
    """What the other end of a connection gets."""
    token = sending.set(True)
    result = store[key]
    sending.reset(token)
    if result is store._results[key]:
        result = store.prepare_to_send(key, result, for_a_worker, False)
    header, frames = serialize(result)
    return deserialize(header, [bytearray(frame) for frame in frames])


def host(array):
    return array if isinstance(array, np.ndarray) else array.get()


@dataclasses.dataclass
class Record:
    label: str
    content: object


VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[3:200],
    lambda a: a[::-1, ::3],
    lambda a: a[7],
    lambda a: a[:, 5:6],
    lambda a: a[:0],
    lambda a: a[1, 2, ...],
    lambda a: a.view("u1")[1:, 1:],
]
CONTAINERS = [
    (list, list),
    (tuple, list),
    (lambda items: dict(enumerate(items)), lambda made: list(made.values())),
    (lambda items: Record("r", [{"deep": items}]), lambda made: made.content[0]["deep"]),
]


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["f8", "f2", "i4", "?", "c16"]),
    views=st.lists(st.sampled_from(VIEWS), min_size=1, max_size=4),
    container=st.sampled_from(CONTAINERS),
    tiers=st.sampled_from([(), (Tier.DEVICE,), (Tier.DEVICE, Tier.HOST)]),
    send=st.booleans(),
)
def test_any_views_in_any_container_return(store, device, dtype, views, container, tiers, send):
    wrap, unwrap = container
    source = np.random.default_rng(0).integers(0, 2000, (300, 256)).astype(dtype)
    array = xp(device).array(source)
    store["key"] = wrap([view(array) for view in views])
    del array
    push_down(store, tiers)
    for _ in range(2):
        found = unwrap(sent(store, "key") if send else store["key"])
        for one, view in zip(found, views, strict=True):
            assert type(one) is xp(device).ndarray
            np.testing.assert_array_equal(host(one), view(source), strict=True)
        del found, one
        push_down(store, tiers)


def test_a_live_result_is_the_very_object(store, device):
    store["key"] = value = {"a": numbers(device, 0)}
    assert store["key"] is value
    assert (store.device, store.host) == (
        ({"key"}, set()) if device == "cuda" else (set(), {"key"})
    )


def test_views_of_one_allocation_count_and_spill_once(store, device):
    array = numbers(device, 0)
    store.update(whole=array, halves=(array[: len(array) // 2], array[len(array) // 2 :]))
    store["strided"] = array[::2]
    del array
    assert store.device | store.host == set(store)
    assert store.runtime.memory.spillable_bytes(store.runtime.memory.compute_tier) == 4 * MiB
    push_down(store)
    assert 4 * MiB <= store.cumulative_metrics["disk-write", "bytes"] < 4.1 * MiB
    assert 4 * MiB <= store.spilled_total.disk < 4.1 * MiB
    whole, halves = store["whole"], store["halves"]
    assert is_numbers(whole, 0)
    assert xp(device).shares_memory(whole, halves[1])


def test_one_array_under_many_keys_spills_nothing(store, device):
    store.spiller.limit = 8 * MiB
    store.update(dict.fromkeys(range(10), numbers(device, 0)))
    store.spiller.spill_excess()
    assert not store.cumulative_metrics
    store.clear()
    assert store.evictor.backlog.device_bytes == len(store.evictor.backlog) == 0


def test_eviction_does_not_wait_for_the_lock_of_a_new_result(store, device):
    """The lock's holder may itself be waiting for memory."""
    store["busy"] = numbers(device, 1)
    store["idle"] = numbers(device, 2)
    with ThreadPoolExecutor(1) as pool, store._results["busy"].lock:
        pool.submit(push_down, store).result(timeout=60)
    assert store.disk == {"idle"}
    assert is_numbers(store["busy"], 1) and is_numbers(store["idle"], 2)


def test_spilling_frees_the_original_and_spilling_again_is_free(store, device):
    store["key"] = array = numbers(device, 3)
    original = weakref.ref(array)
    del array
    for _ in range(3):
        push_down(store)
        assert original() is None
        assert store.runtime.memory.pools[store.runtime.memory.compute_tier].used_bytes < MiB
        assert is_numbers(store["key"], 3)
    assert store.cumulative_metrics["disk-write", "count"] == 1
    assert store.cumulative_metrics.get(("device-to-host", "count"), 1) == 1


def test_a_task_that_writes_into_its_input_and_returns_it_keeps_the_change(store, device):
    array = through_disk(store, numbers(device, 0))
    array += 5
    store["changed"] = array
    del array, store["key"]
    push_down(store)
    assert is_numbers(store["changed"], 5)


def test_an_array_that_a_task_kept_outlives_its_spill(store, device):
    kept = through_disk(store, numbers(device, 1))
    push_down(store)
    del store["key"]
    for seed in range(8):
        store[seed] = numbers(device, 100)
        store.spiller.spill_excess()
    assert is_numbers(kept, 1)


def test_asking_and_deleting_bring_nothing_back(store, device):
    store.update({seed: numbers(device, seed, MiB) for seed in range(4)})
    push_down(store)
    before = store.cumulative_metrics
    assert 1 in store and 9 not in store and len(store) == len(list(store)) == 4
    store.clear()
    assert (
        not {("disk-read", "count"), ("host-to-device", "count")} & store.cumulative_metrics.keys()
    )
    assert before["disk-write", "count"] == 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "bool", "complex64"])
@pytest.mark.parametrize("send", [False, True])
def test_tensors(store, device, dtype, send):
    torch = pytest.importorskip("torch")

    def make():
        values = torch.arange(512 * 256, device=device).reshape(512, 256) % 251
        tensor = values.to(getattr(torch, dtype))
        return {
            "whole": tensor,
            "turned": tensor.T[3:],
            "conjugate": tensor.conj(),
            "no": tensor[:0],
        }

    store["key"] = make()
    push_down(store)
    assert store.disk == {"key"}
    found = sent(store, "key") if send else store["key"]
    for name, wanted in make().items():
        assert type(found[name]) is torch.Tensor
        assert (found[name].dtype, found[name].device) == (wanted.dtype, wanted.device)
        assert torch.equal(found[name], wanted)


def test_a_model_keeps_its_parameters_and_gradients(store, device):
    torch = pytest.importorskip("torch")

    def make():
        torch.manual_seed(0)
        model = torch.nn.Linear(512, 256, device=device)
        model(torch.ones(512, device=device)).sum().backward()
        model.bias.requires_grad_(False)
        return model

    found = through_disk(store, make())
    for ours, wanted in zip(found.parameters(), make().parameters(), strict=True):
        assert isinstance(ours, torch.nn.Parameter) and ours.requires_grad == wanted.requires_grad
        assert torch.equal(ours, wanted) and torch.equal(ours.grad, wanted.grad)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr", "sparse_csc"])
def test_sparse_tensors_spill_and_leave_nothing(store, device, layout):
    torch = pytest.importorskip("torch")
    dense = (torch.arange(90_000, device=device) % 3).reshape(300, 300).float()
    store["key"] = dense.to_sparse(layout=getattr(torch, layout))
    for _ in range(2):
        push_down(store)
        assert store.disk == {"key"}
        assert store["key"].layout == getattr(torch, layout)
        assert torch.equal(store["key"].to_dense(), dense)
    store.clear()
    store.runtime.memory.trim()
    assert store.runtime.memory.pools[Tier.HOST].used_bytes == 0


def test_a_small_view_of_a_reloaded_array_does_not_pin_it(store, device):
    store["view"] = through_disk(store, numbers(device, 4))[:10]
    del store["key"]
    push_down(store)
    assert is_numbers(store["view"], 4)
    assert store.runtime.memory.pools[store.runtime.memory.compute_tier].used_bytes < 4 * MiB


class Modest:
    """Like a Polars frame, it says nothing of its size, and no search finds its contents."""

    def __init__(self, content):
        self.get = lambda: content

    def __reduce__(self):
        return Modest, (self.get(),)


def test_a_result_that_hides_its_size_spills_when_the_process_is_short(store):
    store["key"] = Modest(b"x" * MiB)
    assert store.fast
    store.spiller.free_host_memory(lambda: True)
    assert store.disk == {"key"}
    assert store["key"].get() == b"x" * MiB
    assert store.runtime.memory.pools[Tier.HOST].used_bytes >= MiB


def test_dask_sizes_and_serialises_tensors(device):
    torch = pytest.importorskip("torch")
    from dask.sizeof import sizeof

    serialisers.register()
    tensor = torch.ones(1000, dtype=torch.bfloat16, device=device)
    assert sizeof(tensor) == 2000
    assert sizeof(torch.eye(100, device=device).to_sparse()) == 100 * (4 + 16)
    found = deserialize(*serialize(tensor))
    assert found.device == tensor.device and torch.equal(found, tensor)


@pytest.mark.parametrize("send", [False, True])
def test_tables_and_columns(store, send):
    types = [pa.string(), pa.list_(pa.int32()), pa.dictionary(pa.int8(), pa.string())]
    data = samples.table(0, types, 5000)
    table = sm.Table.from_arrow(data)
    store["key"] = [table, table["c0"]]
    del table
    push_down(store)
    table, column = sent(store, "key") if send else store["key"]
    assert table.to_arrow().to_pylist() == data.to_pylist()
    assert table.schema == data.schema
    assert column.to_arrow().to_pylist() == data["c0"].to_pylist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"x" * MiB,
        lambda: [str(number) for number in range(50_000)],
        lambda: pa.table({"a": np.arange(100_000)}),
        lambda: pd.DataFrame({"a": np.arange(100_000), "b": "text"}),
        lambda: np.ma.masked_less(np.arange(100_000), 5),
        lambda: np.arange(100_000).astype("datetime64[s]"),
        lambda: np.zeros(50_000, [("a", "i4"), ("b", "f8")]),
    ],
)
def test_host_objects_go_to_disk(store, make):
    found, wanted = through_disk(store, make()), make()
    assert type(found) is type(wanted)
    assert found.equals(wanted) if hasattr(found, "equals") else np.all(found == wanted)


class Opaque:
    """Like a library's own class: no search finds its array, and it does not pickle."""

    def __init__(self, array):
        self.get = lambda: array

    def __reduce__(self):
        raise TypeError("only its serialiser knows how")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_what_dasks_cuda_serialisers_know_spills(store, device):
    import cupy
    from cupyx.scipy import sparse

    cuda_serialize.register(Opaque, lambda value: ({}, [value.get().view("u1")]))
    cuda_deserialize.register(Opaque, lambda _, frames: Opaque(cupy.asarray(frames[0]).view("i8")))
    assert is_numbers(through_disk(store, [Opaque(numbers(device, 2))])[0].get(), 2)
    found = through_disk(store, sparse.eye(100_000, format="csr"))
    assert isinstance(found, sparse.csr_matrix) and found.sum() == found.nnz == 100_000


class LoadsBadly:
    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return int, ("not a number", self.array)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda array: (threading.Lock(), array),
        LoadsBadly,
        lambda array: [b"x" * 2 * MiB, LoadsBadly(array)],
    ],
)
def test_what_does_not_pickle_stays_and_the_rest_spills(store, device, wrap, caplog):
    store["stays"] = value = wrap(numbers(device, 0))
    store["goes"] = numbers("cpu", 1)
    push_down(store)
    assert store.disk == {"goes"}
    assert store["stays"] is value
    assert caplog.text.count("'stays' stays in memory") == 1


@contextmanager
def files_up_to(nbytes):
    old = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, old[1][1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old[1])
        signal.signal(signal.SIGXFSZ, old[0])


def test_a_full_disk_loses_no_result(store, device, tmp_path):
    with files_up_to(5 * MiB), pytest.raises(sm.DiskFull, match=str(tmp_path)):
        for seed in range(20):
            store[seed] = numbers(device, seed, 2 * MiB)
            if device == "cpu" and seed > 8:
                push_down(store)
    assert len(store) >= 8
    for seed in list(store):
        assert is_numbers(store[seed], seed)


def test_a_result_that_is_released_while_it_moves_is_forgotten(store, device):
    store["key"] = numbers(device, 0)
    push_down(store)
    result = store._results["key"]
    del store["key"]
    store.evictor.track("key", result)
    assert not store.evictor.maybe_spilled


def test_deleting_leaves_no_memory_or_file(store, device, tmp_path):
    for seed in range(20):
        store[seed] = numbers(device, seed, 2 * MiB), str(seed) * 5000
        store.spiller.spill_excess()
    assert watch.open_files_in(tmp_path)
    assert is_numbers(store[0][0], 0)
    store.clear()
    gc.collect()
    store.runtime.memory.trim()
    assert not watch.open_files_in(tmp_path)
    assert [pool.used_bytes for pool in store.runtime.memory.pools.values()] == [0] * len(
        store.runtime.memory.pools
    )


def queue(store, keys):
    """A worker's state with a ready task for each key, in that order."""
    tasks = {key: SimpleNamespace(key=key, dependents=[]) for key in keys}
    ready = [
        SimpleNamespace(state="ready", priority=(1, place), dependencies=[tasks[key]])
        for place, key in enumerate(keys)
    ]
    for task in ready:
        task.dependencies[0].dependents.append(task)
    store.evictor.policy.state = SimpleNamespace(tasks=tasks, ready=ready, constrained=[])


def test_what_the_queue_needs_last_goes_first(store, device):
    store.close()  # of its thread, which would prefetch
    for key in "abcde":
        store[key] = numbers(device, 0, MiB)
        store[key]
    queue(store, "adb")
    order, tier = [], store.runtime.memory.compute_tier
    while store.evictor.evict_one(tier):
        here = store.device if device == "cuda" else store.host
        order += set("abcde") - here - set(order)
    assert "".join(order) == "cebda"


def test_what_the_queue_needs_next_is_fetched_ahead(store, device):
    store.update({seed: numbers(device, seed, 2 * MiB) for seed in range(6)})
    push_down(store)
    queue(store, [4, 1, 0, 5])
    store.wake()
    watch.until(lambda: store.disk == {0, 2, 3, 5}, "the two that fit a third of the budget")


def test_threads_read_while_others_evict(store, device):
    store.update({seed: numbers(device, seed, MiB) for seed in range(8)})
    wrong, stop = [], threading.Event()

    def read(offset):
        try:
            for turn in range(100):
                seed = (3 * turn + offset) % 8
                if not is_numbers(store[seed], seed):
                    wrong.append(seed)
        except Exception as error:
            wrong.append(error)
        stop.set()

    threads = [threading.Thread(target=read, args=[offset]) for offset in range(3)]
    for thread in threads:
        thread.start()
    while not stop.wait(0.001):  # spinning would keep the GIL from the readers
        push_down(store)
    for thread in threads:
        thread.join()
    assert not wrong
