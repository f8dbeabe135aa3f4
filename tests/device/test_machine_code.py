"""Kernels of a copy of the package, so that a test can change their sources."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanmem

CALLEE = """
from spanmem.device.pointers import kernel

@kernel
def step(n):
    return n + {}
"""
CALLER = """
import numpy as np
from spanmem.device.pointers import kernel
from spanmem.trial_callee import step

@kernel
def twice(n):
    return step(step(n))

def plain(record, n):
    if n < 0:
        raise ValueError
    return record["base"] + twice(n)

LARGE = np.arange(1 << 18) * 2

def looking_up(record, n):
    return LARGE[n]

def allocating(record, n):
    return np.arange(n).sum()
"""
PROGRAM = """
import sys
import numpy as np
from spanmem.device.machine_code import Entry

record = np.array([(100,)], [("base", np.int64)])
entry = Entry("spanmem.trial_caller", sys.argv[1], record.dtype, int)
{}
try:
    print(entry(record.ctypes.data, int(sys.argv[2])), "numba" in sys.modules)
except RuntimeError as error:
    print(error)
"""


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(spanmem.__file__).parent, tmp_path / "spanmem", ignore=ignored)
    (copy / "trial_callee.py").write_text(CALLEE.format(1))
    (copy / "trial_caller.py").write_text(CALLER)
    return copy


def call(package, name, number, before="", **variables):
    environment = os.environ | {"SPANMEM_CACHE_DIR": str(package.parent / "cache")} | variables
    words = [sys.executable, "-c", PROGRAM.format(before), name, str(number)]
    done = subprocess.run(
        words, cwd=package.parent, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_cached_code_runs_without_numba_until_a_callee_changes(package):
    assert call(package, "plain", 5, NUMBA_LOOP_VECTORIZE="0") == "107 True"
    assert call(package, "plain", 5) == "107 True"
    assert call(package, "plain", 5) == "107 False"
    assert call(package, "plain", -1) == "the kernel spanmem.trial_caller.plain raised an exception"
    (package / "trial_callee.py").write_text(CALLEE.format(10))
    assert call(package, "plain", 5) == "125 True"


@pytest.mark.parametrize("name", ["allocating", "looking_up"])
def test_a_kernel_that_needs_something_of_its_process_is_compiled_each_time(package, name):
    assert [call(package, name, 5) for _ in "12"] == ["10 True"] * 2


def test_an_upgrade_under_a_live_process_leaves_nothing_stale(package):
    upgrade = f"open(old.__file__, 'w').write({CALLEE.format(10)!r})"
    call(package, "plain", 5, f"import spanmem.trial_callee as old; {upgrade}")
    assert call(package, "plain", 5) == "125 True"


def test_another_thread_imports_kernels_while_one_is_compiled(package):
    before = """
import threading, time
def meanwhile():
    while "numba" not in sys.modules:
        time.sleep(0.001)
    import spanmem.device.pointers
threading.Thread(target=meanwhile).start()
"""
    assert call(package, "plain", 5, before) == "107 True"
