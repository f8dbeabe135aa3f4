"""Tables from other producers of Arrow's C device interface, whose memory must stay alive."""

import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import spanmem as sm
from spanmem.table.interop import c_data

ROWS = 1000


class Producer:
    """Exports two int64 columns that only the root array owns. Releasing it spoils them."""

    def __init__(self, device_type=1, event=None, columns=None):
        self.released = False
        self._device_type, self._event = device_type, ctypes.c_void_p(event)
        self._columns = columns or [np.arange(ROWS), np.arange(ROWS) * 2]

    def __arrow_c_device_array__(self, requested_schema=None):
        children = tuple(c_data.ArrayExport(ROWS, 0, [None, column]) for column in self._columns)
        token = np.zeros(1, np.uint8)  # kept by the root, and by no child
        weakref.finalize(token, self._release)
        capsule = c_data.to_capsule(c_data.ArrayExport(ROWS, 0, [token], children), None, None)
        struct = c_data.open_capsule(capsule)
        struct.array.buffers[0] = None
        struct.device_type = self._device_type
        if self._event:
            struct.sync_event, struct.device_id = ctypes.pointer(self._event), 0
        return pa.schema({"a": "int64", "b": "int64"}).__arrow_c_schema__(), capsule

    def _release(self):
        self.released = True
        for column in self._columns:
            column[:] = -1


WANTED = pa.table({"a": np.arange(ROWS), "b": np.arange(ROWS) * 2})


def test_the_root_array_lives_as_long_as_any_column_and_no_longer(ctx):
    producer = Producer()
    table = sm.Table.from_arrow(producer)
    gc.collect()
    assert table.to_arrow() == WANTED
    column = table["b"]
    table.close()
    assert column.to_arrow() == WANTED["b"]
    del column
    ctx.runtime.memory.trim()
    assert producer.released


def test_datasets_and_shuffles_keep_the_rows_and_release_the_producer(ctx):
    producers = [Producer(), Producer()]
    ds = sm.from_arrow(producers[0])
    with sm.Shuffler(1) as shuffler:
        shuffler.insert(producers[1], "a")
        shuffler.finish()
        ctx.runtime.memory.trim()
        assert [producer.released for producer in producers] == [True, True]
        assert pa.concat_tables(piece.to_arrow() for piece in shuffler.extract(0)) == WANTED
    assert ds.collect() == WANTED


def test_a_cpu_rank_refuses_pinned_memory_that_a_gpu_is_writing():
    with sm.init(device="cpu"), pytest.raises(ValueError, match="may still be writing"):
        sm.Table.from_arrow(Producer(c_data.PINNED, event=1))


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_the_producers_event_is_waited_for(pinned):
    import cupy
    import cupyx

    late_fill = cupy.RawKernel(
        """extern "C" __global__ void late_fill(long long* a, long long* b) {
          for (long long start = clock64(); clock64() - start < 500000000;) {}
          a[threadIdx.x] = threadIdx.x;
          b[threadIdx.x] = 2 * threadIdx.x;
        }""",
        "late_fill",
    )
    with sm.init(device="cuda", device_memory="64MiB"):
        sm.from_arrow({"a": cupy.arange(ROWS)}).collect()  # so that compiling hides no race
        zeros = cupyx.zeros_pinned if pinned else cupy.zeros
        columns = [zeros(ROWS, np.int64), zeros(ROWS, np.int64)]
        addresses = [np.uint64(c.ctypes.data if pinned else c.data.ptr) for c in columns]
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            late_fill((1,), (ROWS,), tuple(addresses))
            filled = stream.record()
        producer = Producer(c_data.PINNED if pinned else c_data.CUDA, filled.ptr, columns)
        assert sm.from_arrow(producer).collect() == WANTED


def test_a_slice_of_a_pylibcudf_table_is_copied_before_its_export(ctx, monkeypatch):
    def column(offset, *children):
        return SimpleNamespace(offset=lambda: offset, children=lambda: children)

    class Table(Producer):
        def __init__(self, *columns):
            super().__init__(columns=[np.zeros(ROWS, np.int64)] * 2)
            self.columns, self.copy = lambda: columns, Producer

    monkeypatch.setitem(sys.modules, "pylibcudf", SimpleNamespace(Table=Table))
    assert sm.Table.from_arrow(Table(column(0), column(0, column(3)))).to_arrow() == WANTED
    assert not sm.Table.from_arrow(Table(column(0))).to_arrow()["a"].to_numpy().any()
