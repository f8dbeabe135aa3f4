"""Faults that `--plant` adds to the ranks' work, one for each thing that the soak looks for."""

import mmap
import os
import subprocess
import tempfile
import threading
import time
from typing import Any

import numpy as np
import pyarrow as pa

import spanmem as sm
from benchmarks.soak.operations import Operation, Shuffle, Write
from benchmarks.soak.trial import PROMISED_SECONDS


class WrongRow(Shuffle):
    def run(self, ctx: sm.Context, inputs: pa.Table) -> Any:
        order = np.arange(len(inputs))
        order[:1] = order[-1:]
        return super().run(ctx, inputs.set_column(1, "key", inputs["key"].take(order)))


class HalfWritten(Write):
    def run(self, ctx: sm.Context, inputs: pa.Table) -> None:
        try:
            super().run(ctx, inputs)
        except sm.RankFailed:
            (self.folder / "output").mkdir(exist_ok=True)
            (self.folder / "output" / "part-99999.parquet").touch()
            raise


class _Quick(Operation):
    """A barrier, after which each rank keeps what `leak` gives, once for each seed."""

    def inputs(self, rank: int) -> None:
        return None

    def run(self, ctx: sm.Context, inputs: None) -> None:
        if self.seed not in ctx.state:
            ctx.state[self.seed] = self.leak(ctx)
        try:
            sm.barrier()
        except sm.RankFailed as error:
            self.on_failure(ctx, error)
            raise

    def check(self, results: list[None]) -> None:
        pass

    def leak(self, ctx: sm.Context) -> object:
        return None

    def on_failure(self, ctx: sm.Context, error: sm.RankFailed) -> None:
        pass


class Hang(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return ctx.rank and threading.Event().wait()


class Late(_Quick):
    def on_failure(self, ctx: sm.Context, error: sm.RankFailed) -> None:
        time.sleep(PROMISED_SECONDS + 0.1)


class WrongBlame(_Quick):
    def on_failure(self, ctx: sm.Context, error: sm.RankFailed) -> None:
        raise sm.RankFailed(ctx.rank, error.reason)


class Memory(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return np.ones(16 << 20, np.uint8)


class DeviceMemory(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        import cupy

        return cupy.cuda.runtime.malloc(8 << 20)


class Descriptor(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return os.open(os.devnull, os.O_RDONLY)


class Thread(_Quick):
    def leak(self, ctx: sm.Context) -> None:
        threading.Thread(target=threading.Event().wait, daemon=True).start()


class Pool(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return sm.Table.from_arrow({"kept": [1]})


class SpillFile(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return ctx.runtime.memory.disk.allocate(1)


class Process(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        return subprocess.Popen(["sleep", "600"], start_new_session=True)


class SharedMemory(_Quick):
    def leak(self, ctx: sm.Context) -> object:
        descriptor, _ = tempfile.mkstemp(prefix="spanmem-soak-", dir="/dev/shm")
        os.ftruncate(descriptor, 1)
        return mmap.mmap(descriptor, 1)


class File(_Quick):
    def on_failure(self, ctx: sm.Context, error: sm.RankFailed) -> None:
        tempfile.mkstemp()


FAULTS = {kind.__name__: kind for kind in (WrongRow, HalfWritten, *_Quick.__subclasses__())}
