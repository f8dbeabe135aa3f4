"""An exception at any point inside the memory manager leaves it sound."""

import contextlib
import ctypes
import enum
import gc
import inspect
import itertools
import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import spanmem as sm
from spanmem.device import arrays
from spanmem.device.gpu import DriverError
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.device_slabs import DeviceSlabs
from spanmem.memory.pools.host_slabs import HostSlabs
from spanmem.memory.pools.slab_pool import SlabPool
from spanmem.runtime import buffer_access
from spanmem.runtime.work import run_operator

MiB = 1 << 20
PACKAGES = tuple(os.path.join(os.path.dirname(sm.__file__), name) for name in ("memory", "runtime"))


@pytest.fixture
def small(device, tmp_path):
    # These tests collect garbage thousands of times, and need not visit what earlier ones left.
    gc.collect()
    gc.freeze()
    budgets = {"device_memory": "8MiB", "host_memory": "4MiB"}
    with sm.init(device=device, spill_dir=tmp_path, **budgets) as ctx:
        yield ctx


def exercise(ctx, kept):
    """Allocate, spill, fetch, split, borrow, reserve and free. Fills ``kept`` with buffers."""
    runtime = ctx.runtime
    xp = runtime.gpu.cupy if runtime.gpu else np
    size = runtime.memory.pools[runtime.memory.compute_tier].budget // 5

    def halves(work):
        work.read(kept[0])
        return work.make_parts_spillable(work.allocate(size), [0, 4096, 8192])

    def greedy(work):
        if next(attempts) == 0:
            raise sm.OutOfMemory("so that it is tried again")
        work.allocate(3 * size)

    attempts = itertools.count()
    for mark in range(9 if runtime.gpu else 6):
        kept[mark] = buffer_access.copy_in(runtime, xp.full(size, mark, np.uint8))
    parts = run_operator(runtime, halves)
    borrowed = runtime.memory.borrow(xp.zeros(size // 2, np.uint8))
    view = buffer_access.borrow_view(runtime, kept[1])
    runtime.memory.pin(kept[2], Tier.HOST, pageable=True)
    del parts, borrowed, view, kept[3]
    run_operator(runtime, greedy)
    with ctx.memory.reserve(2 * size):
        pass
    runtime.memory.trim()


def check_sound(ctx, kept):
    """The buffers are whole, another thread can work, and the whole budget comes back."""
    runtime, passed = ctx.runtime, []
    assert not runtime.memory.operations.inside()

    def check():
        for mark in list(kept):
            found = buffer_access.borrow_view(runtime, kept.pop(mark))
            assert found.min() == mark == found.max()
            del found
        gc.collect()
        runtime.memory.trim()
        for tier, pool in runtime.memory.pools.items():
            assert (pool.used_bytes, pool.charged_bytes, runtime.memory.spillable_bytes(tier)) == (
                0,
                0,
                0,
            )
            whole = run_operator(
                runtime, lambda _, t=tier, p=pool: runtime.memory.allocate(t, p.budget)
            )
            assert pool.try_allocate(1) is None
            assert pool.peak <= pool.budget or tier is Tier.HOST  # a pageable copy may overdraw
            del whole
        runtime.memory.trim()
        assert runtime.memory.disk.used_bytes == 0
        passed.append(True)

    thread = threading.Thread(target=check, daemon=True)
    thread.start()
    thread.join(60)
    assert passed


@contextlib.contextmanager
def at_each_call(visit):
    """Call ``visit(place)`` wherever Python could raise an interrupt in the ``PACKAGES``.

    That is on entering a function, and on returning from one that is written in C.
    """

    def profile(frame, event, _):
        entering = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if entering or event == "c_return":
            frames = [frame.f_back, frame] if entering else [frame]
            ours = [found for found in frames if found.f_code.co_filename.startswith(PACKAGES)]
            if ours:
                visit((ours[0].f_code.co_qualname, ours[0].f_lasti, event))

    gc.disable()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.slow
def test_an_interrupt_at_any_call(small):
    exercise(small, {})
    counts = Counter()
    with at_each_call(lambda place: counts.update([place])):
        exercise(small, {})
    if small.device == "cuda":  # each turn pins memory anew, so leave out what the CPU covers
        on_gpu = "DeviceSlabs", "HostSlabs", "Copier", "Work.", "_map", "_loan", "fence"
        counts = {place: 1 for place in counts if place[0].startswith(on_gpu)}
    errors = itertools.cycle([KeyboardInterrupt, MemoryError])
    raised = 0
    for target, count in counts.items():
        for turn in {0, count // 2}:
            kept, visits, error = {}, itertools.count(), next(errors)

            def interrupt(place, target=target, turn=turn, visits=visits, error=error):
                if place == target and next(visits) == turn:
                    raise error

            try:
                with at_each_call(interrupt):
                    exercise(small, kept)
            except error:
                raised += 1
            try:
                check_sound(small, kept)
            except AssertionError as failure:
                failure.add_note(f"after {error.__name__} at {target}, turn {turn}")
                raise
    assert raised > len(counts) // 2 > 20


@pytest.mark.slow
def test_the_recursion_limit_at_any_depth(small):
    exercise(small, {})

    def deepest(level=0):
        try:
            return deepest(level + 1)
        except RecursionError:
            return level

    def descend(levels, kept):
        return descend(levels - 1, kept) if levels else exercise(small, kept)

    most, raised = deepest(), 0
    for room in range(80):
        kept = {}
        try:
            descend(most - room, kept)
        except (RecursionError, ctypes.ArgumentError):  # ctypes wraps the former
            raised += 1
        check_sound(small, kept)
    assert 10 < raised < 80


class Status(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_UNKNOWN = 999


class FakeDriver(mock.MagicMock):
    """Keeps the driver's books on slabs, and fails the call whose number is ``failing``."""

    def start(self, failing):
        self.CUresult = Status
        self.handles, self.mapped, self.pinned = set(), {}, set()
        self.calls, self.failing = itertools.count(), failing
        return self

    def _get_child_mock(self, **options):
        return mock.MagicMock(**options)

    def cuMemGetAllocationGranularity(self, *_):
        return Status.CUDA_SUCCESS, MiB

    def cuMemAddressReserve(self, *_):
        return Status.CUDA_SUCCESS, 1 << 40

    def _answer(self, effect):
        if next(self.calls) == self.failing:
            return (Status.CUDA_ERROR_UNKNOWN,)
        return Status.CUDA_SUCCESS, effect()

    def cuMemCreate(self, *_):
        handle = object()
        return self._answer(lambda: self.handles.add(handle) or handle)

    def cuMemRelease(self, handle):
        assert handle not in self.mapped.values()
        self.handles.remove(handle)
        return (Status.CUDA_SUCCESS,)

    def cuMemMap(self, address, nbytes, offset, handle, flags):
        assert address not in self.mapped and handle in self.handles
        return self._answer(lambda: self.mapped.update({address: handle}))

    def cuMemSetAccess(self, *_):
        return self._answer(lambda: None)

    def cuMemUnmap(self, address, nbytes):
        if address not in self.mapped:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        return self._answer(lambda: self.mapped.pop(address))

    def cuMemHostRegister(self, address, *_):
        assert address not in self.pinned
        return self._answer(lambda: self.pinned.add(address))

    def cuMemHostUnregister(self, address):
        self.pinned.remove(address)
        return (Status.CUDA_SUCCESS,)


def fake_gpu(failing):
    driver = FakeDriver().start(failing)
    return SimpleNamespace(
        driver=driver, ordinal=0, default_stream=mock.Mock(), activate=lambda: None
    )


@pytest.mark.parametrize("failing", range(32))
def test_a_driver_call_that_fails_while_device_slabs_are_made_moved_or_released(failing):
    gpu = fake_gpu(failing)
    pool, blocks = SlabPool(6 * MiB, DeviceSlabs(6 * MiB, gpu), gpu), []
    with pytest.raises(DriverError):
        for _ in range(6):
            blocks.append(pool.try_allocate(MiB))
        del blocks[::2]
        pool.try_allocate(3 * MiB)
        pool.trim()
        pool.try_allocate(3 * MiB)
    blocks.append(pool.try_allocate((6 - len(blocks)) * MiB or 1))
    used = {b.address + at for b in blocks if b for at in range(0, b.nbytes, MiB)}
    assert used == gpu.driver.mapped.keys() and len(gpu.driver.handles) == 6
    blocks.clear()
    pool.trim()
    assert (pool.used_bytes, gpu.driver.handles, gpu.driver.mapped) == (0, set(), {})


def test_a_slab_that_could_not_be_pinned_is_not_used_again():
    gpu = fake_gpu(failing=2)
    pool = SlabPool(4 * MiB, HostSlabs(4 * MiB, gpu), gpu)
    with pytest.raises(sm.OutOfMemory, match="cannot pin"):
        pool.try_allocate(MiB)
    block = pool.try_allocate(4 * MiB)
    arrays.view(block.address, block.nbytes)[:] = 1
    assert len(gpu.driver.pinned) == 4 * MiB // pool.slabs.size
    del block
    pool.trim()
    assert (pool.used_bytes, gpu.driver.pinned) == (0, set())
