"""Forked processes, such as a DataLoader's workers, beside a parent that goes on working."""

import numpy as np
import pytest

import spanmem as sm
from spanmem.store.backend.call import StoreCall
from tests.forking import another_thread_inside, fork
from tests.store.arrays import fill, same_bits, table

IDS, VALUES = np.arange(8000, dtype=np.int32), table(8000, 64)


def filled(ctx, kind):
    """A store, and what checks all its rows."""
    if kind == "keys":
        (x := sm.KVStore(64, "float32")).put(IDS, VALUES)
        return x, lambda: same_bits(x.get(IDS)[0], VALUES)
    x = fill(ctx, sm.DistTensor(VALUES.shape, "float32", location=kind), VALUES)
    return x, lambda: same_bits(x.gather(IDS), VALUES)


every_kind = pytest.mark.parametrize("kind", ["cpu", "disk", "keys"])


def test_it_reads_but_does_not_write(on_one_cpu_rank):
    def job(ctx):
        ids = np.arange(8000)
        with fill(ctx, sm.DistTensor((8000, 256), "float32"), values := table(8000, 256)) as x:

            def work():
                same_bits(x.gather(ids), values)
                with pytest.raises(RuntimeError, match="forked process"):
                    x.scatter(ids, values)

            return fork(work)()

    assert on_one_cpu_rank(job) == 0


@every_kind
def test_it_needs_no_lock_that_another_thread_had(on_one_cpu_rank, kind):
    def job(ctx):
        x, check = filled(ctx, kind)
        with x:
            check()
            runtime = ctx.runtime
            locks = (
                runtime.memory._lock,
                runtime.memory._host._lock,
                runtime.recorder._lock,
                runtime.memory.disk._lock,
            )
            with another_thread_inside(StoreCall(x.backend, "", only_reads=True), *locks):
                status = fork(lambda: (check(), x.close()))()
            check()
            return status

    assert on_one_cpu_rank(job) == 0


@every_kind
def test_it_refuses_a_store_that_was_half_written(on_one_cpu_rank, kind):
    def job(ctx):
        x, check = filled(ctx, kind)

        def refused():
            with pytest.raises(RuntimeError, match="while another thread was writing"):
                check()

        with x:
            with another_thread_inside(StoreCall(x.backend, "")):
                during = fork(refused)()
            return during, fork(check)()

    assert on_one_cpu_rank(job) == (0, 0)


def test_during_compiling_it_runs_loaded_kernels_and_refuses_others(on_one_cpu_rank):
    def job(ctx):
        import numba
        from numba.core.compiler_lock import global_compiler_lock

        x, check = filled(ctx, "cpu")
        kernel = numba.njit(lambda: 1)

        def work():
            check()
            with pytest.raises(RuntimeError, match="while another thread was loading"):
                kernel()

        with x:
            check()
            with another_thread_inside(global_compiler_lock):
                during = fork(work)()
            return during, fork(kernel)()

    assert on_one_cpu_rank(job) == (0, 0)
