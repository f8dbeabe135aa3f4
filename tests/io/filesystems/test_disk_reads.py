"""Reading many ranges of a file at once."""

import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import spanmem as sm
from spanmem.io.filesystems.disk_reads import DiskFile
from spanmem.io.filesystems.paths import InputFile, locate

DATA = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.parametrize("lanes", [1, 16])
def test_reads_that_overlap_in_time_fill_their_own_targets(path, lanes):
    rng = np.random.default_rng(lanes)
    positions, sizes = rng.integers(0, 1 << 19, (8, 50)), rng.integers(1, 50_000, (8, 50))
    found = np.zeros(sizes.sum(), np.uint8)
    targets = found.ctypes.data + sizes.cumsum().reshape(sizes.shape) - sizes
    with closing(DiskFile(InputFile(locate(path), len(DATA)), lanes)) as file:
        for wait in list(map(file.start_reading, positions, targets, sizes)):
            wait()
    ranges = zip(positions.flat, sizes.flat, strict=True)
    assert (found == np.concatenate([DATA[start : start + size] for start, size in ranges])).all()


def test_a_file_with_no_read_under_way_holds_one_descriptor(path):
    found, positions = np.zeros(32, np.uint8), np.arange(32)
    with closing(DiskFile(InputFile(locate(path), len(DATA)), 16)) as file:
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(2):
            file.start_reading(positions, found.ctypes.data + positions, np.ones(32, np.int64))()
            assert len(os.listdir("/proc/self/fd")) <= before
    assert (found == DATA[:32]).all()


def test_a_file_that_shrinks_meanwhile_is_named(path):
    found = np.zeros(2000, np.uint8)
    with closing(DiskFile(InputFile(locate(path), len(DATA)), 2)) as file:
        path.write_bytes(DATA[:1500])
        targets = found.ctypes.data + np.array([0, 1000])
        wait = file.start_reading(np.array([0, 1000]), targets, np.array([1000, 1000]))
        with pytest.raises(sm.DamagedData, match="data has changed"):
            wait()


_COUNT_THREADS = """
import os, sys, numpy as np
from spanmem.io.filesystems.disk_reads import DiskFile, limit_threads
from spanmem.io.filesystems.paths import InputFile, locate
file, found = DiskFile(InputFile(locate(sys.argv[1]), 1 << 20), 16), np.zeros(1 << 20, np.uint8)
before, starts = len(os.listdir("/proc/self/task")), np.arange(0, 1 << 20, 1 << 12)
limit_threads(3)
file.start_reading(starts, found.ctypes.data + starts, np.full(len(starts), 1 << 12))()
print(len(os.listdir("/proc/self/task")) - before)
"""


def test_the_threads_that_read_can_be_limited(path):
    assert int(subprocess.check_output([sys.executable, "-c", _COUNT_THREADS, path])) <= 3
