"""Tables in a forked process, beside a parent that goes on working."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem import context
from spanmem.device import forks
from spanmem.device.kernels import module
from spanmem.runtime import current
from tests.forking import another_thread_inside, fork
from tests.workers import MiB


def rows(number):
    return pa.table({"v": np.arange(MiB // 8) + number})


def tables(numbers):
    return {number: sm.Table.from_arrow(rows(number)) for number in numbers}


def damaged(made):
    return [number for number, t in made.items() if not t.to_arrow().equals(rows(number))]


@pytest.mark.parametrize("child", ["spills", "frees"])
def test_it_leaves_its_parents_spilled_rows_alone(on_one_cpu_rank, child):
    def job(ctx):
        first = tables(range(80))

        def work():
            if child == "spills":
                assert not damaged(tables(range(500, 580)) | {3: first[3]})
            else:
                del first[1], first[2]
                ctx.runtime.memory.collect()

        finish = fork(work)
        first = {number: first[number] for number in range(10)}  # so that it spills others
        later = tables(range(100, 180))
        return finish(), damaged(first | later), ctx.stats().spilled_to_disk_bytes > 0

    assert on_one_cpu_rank(job) == (0, [], True)


def checks(made):
    def check():
        assert not damaged(made)

    return check


@pytest.mark.parametrize("holder", ["manager", "pool"])
def test_it_refuses_memory_that_was_half_changed(on_one_cpu_rank, holder):
    def job(ctx):
        check, runtime = checks(tables(range(80))), ctx.runtime

        def refused():
            with pytest.raises(RuntimeError, match="while another thread was allocating"):
                check()

        def refused_in_its_child_too():
            refused()
            assert fork(refused)() == 0

        with another_thread_inside(
            runtime.memory._lock if holder == "manager" else runtime.memory._host._lock
        ):
            during = fork(refused_in_its_child_too)()
        return during, fork(check)()

    assert on_one_cpu_rank(job) == (0, 0)


def test_it_needs_no_other_lock_that_a_thread_had(on_one_cpu_rank):
    def job(ctx):
        check, runtime = checks(tables(range(80))), ctx.runtime

        def work():
            check()
            assert ctx.stats().spilled_to_disk_bytes > 0
            runtime.memory._host.overdraw(0)
            with current._lock, context._lock, runtime.memory.operations._retry_turn:
                pass

        locks = (
            runtime.recorder._lock,
            runtime.memory.copier._lock,
            runtime.memory.disk._lock,
            current._lock,
        )
        locks += (
            context._lock,
            runtime.memory._host._charging,
            runtime.memory.operations._retry_turn,
        )
        with another_thread_inside(*locks):
            return fork(work)()

    assert on_one_cpu_rank(job) == 0


def test_it_reads_a_table_that_another_thread_was_fetching_from_disk(on_one_cpu_rank):
    def job(ctx):
        made, gate, parent = tables(range(80)), threading.Barrier(2), os.getpid()
        read, first = ctx.runtime.memory.copier.read, [True]

        def slow(*arguments, **options):
            if os.getpid() == parent and first and first.pop():
                gate.wait(60), gate.wait(60)
            read(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
            patch.setattr(ctx.runtime.memory.copier, "read", slow)
            fetching = pool.submit(damaged, {0: made[0]})
            gate.wait(60)
            status = fork(checks(made))()
            gate.wait(60)
        return status, fetching.result()

    assert on_one_cpu_rank(job) == (0, [])


def test_it_does_not_wait_for_memory_that_another_thread_would_have_freed(on_one_cpu_rank):
    def job(ctx):
        runtime, size = ctx.runtime, ctx.memory.host_budget * 2 // 3

        def work():
            with pytest.raises(sm.OutOfMemory):
                ctx.memory.reserve(size)

        working = runtime.memory.operations
        with ctx.memory.reserve(size), another_thread_inside(working.first_try(), working):
            return fork(work)()

    assert on_one_cpu_rank(job) == 0


def test_it_refuses_kernels_that_were_half_loaded(on_one_cpu_rank):
    def job(ctx):
        def work():
            with pytest.raises(RuntimeError, match="while another thread was loading"):
                module.KernelModule(sm.__file__).cpu.kernel()

        with another_thread_inside(module._lock):
            return fork(work)()

    assert on_one_cpu_rank(job) == 0


def test_it_computes_a_property_that_another_thread_was_computing(on_one_cpu_rank):
    def job(ctx):
        gate, parent, cached = threading.Barrier(2), os.getpid(), forks.cached_property

        class Slow:
            @cached
            def value(self):
                if os.getpid() == parent:
                    gate.wait(60), gate.wait(60)
                return object()

        slow = Slow()
        with ThreadPoolExecutor(1) as pool:
            computing = pool.submit(lambda: slow.value)
            gate.wait(60)
            status = fork(lambda: Slow().value)()
            gate.wait(60)
        return status, computing.result() is slow.value

    assert on_one_cpu_rank(job) == (0, True)
