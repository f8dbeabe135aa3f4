"""The disk cache of CPU kernels, in programs of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanmem

pytestmark = pytest.mark.slow

CALLEE = """
from spanmem.device.kernels.intrinsics import kernel

@kernel
def step(n):
    return n + {}
"""
CALLER = """
from spanmem.device.kernels.intrinsics import kernel
from spanmem.trial_callee import step

@kernel
def twice(n):
    return step(step(n))
"""
CALL = "from spanmem.trial_caller import twice; print(twice(5), len(twice.stats.cache_hits))"

# Given a folder, each process waits there for the other, and then dawdles in the middle of saving.
SIGNATURES = """
import pathlib, sys, time
from numba.core import event
from numba.core.caching import IndexDataCacheFile
from spanmem.device.kernels.intrinsics import kernel

class Meet(event.Listener):
    def on_start(self, _):
        pathlib.Path(sys.argv[2], sys.argv[1]).touch()
        while len(list(pathlib.Path(sys.argv[2]).iterdir())) < 2:
            time.sleep(0.01)

    def on_end(self, _):
        pass

if sys.argv[2:]:
    event.register("numba:compile", Meet())
    save = IndexDataCacheFile._save_index
    IndexDataCacheFile._save_index = lambda *arguments: (time.sleep(1), save(*arguments))

@kernel
def twice(x):
    return x + x

print(twice(1.25 if sys.argv[1] == "float" else 3), len(twice.stats.cache_hits))
"""


@pytest.fixture
def package(tmp_path):
    """A copy of spanmem with two more kernels, whose sources a test can change."""
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(spanmem.__file__).parent, tmp_path / "spanmem", ignore=ignored)
    (copy / "trial_callee.py").write_text(CALLEE.format(1))
    (copy / "trial_caller.py").write_text(CALLER)
    return copy


def call(package, before="pass"):
    command = [sys.executable, "-c", f"{before}; {CALL}"]
    return subprocess.check_output(command, cwd=package.parent, text=True).split()


def test_a_kernel_is_cached_until_a_callee_in_another_file_changes(package):
    assert call(package) == ["7", "0"]
    assert call(package) == ["7", "1"]
    (package / "trial_callee.py").write_text(CALLEE.format(10))
    assert call(package) == ["25", "0"]
    assert len(list(package.glob("__pycache__/trial_caller.*.nb?"))) == 2  # an index, and the code


def test_code_from_a_debugging_run_is_not_reused(package):
    assert call(package, "import os; os.environ['NUMBA_OPT'] = '0'") == ["7", "0"]
    assert call(package) == ["7", "0"]


def test_an_upgrade_under_a_live_process_leaves_nothing_stale(package):
    upgrade = f"open(old.__file__, 'w').write({CALLEE.format(10)!r})"
    call(package, f"import spanmem.trial_callee as old; {upgrade}")
    assert call(package) == ["25", "0"]


def test_kernels_run_with_nowhere_to_cache_them(tmp_path):
    """The user may be root, so a file stands where each folder would be."""
    (program := tmp_path / "program.py").write_text(SIGNATURES)
    (tmp_path / "__pycache__").touch()
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"HOME": os.devnull}
    done = subprocess.run([sys.executable, program, "int"], env=environment, capture_output=True)
    assert done.stdout.split() == [b"6", b"0"], done.stderr
    assert done.stderr.count(b"set NUMBA_CACHE_DIR") == 1


def test_ranks_that_save_different_signatures_at_once_do_not_mix_them_up(tmp_path):
    (program := tmp_path / "program.py").write_text(SIGNATURES)
    (folder := tmp_path / "arrived").mkdir()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_both(*more):
        processes = [
            subprocess.Popen(
                [sys.executable, program, kind, *more], env=environment, stdout=subprocess.PIPE
            )
            for kind in ("float", "int")
        ]
        return [process.communicate()[0].split() for process in processes]

    assert run_both(folder) == [[b"2.5", b"0"], [b"6", b"0"]]
    assert run_both() == [[b"2.5", b"1"], [b"6", b"1"]]
