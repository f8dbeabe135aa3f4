import os
import subprocess
import sys

MODULE = """
import sys
import numpy as np
from spanmem.device.kernels.intrinsics import kernel

@kernel
def total(n):
    values = np.empty(n, np.int64)
    for i in range(n):
        values[i] = i
    return values[n - 1] + values[n - 2] + n - 2

print(total(5), len(total.stats.cache_hits), "numba.np.arraymath" in sys.modules)
print(total(np.int32(4)) if sys.argv[1:] else "")
"""


def test_a_cached_kernel_loads_without_the_compiler_and_others_still_compile(tmp_path):
    (program := tmp_path / "program.py").write_text(MODULE)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, program, *more], env=environment, text=True)
        for more in ([], ["again"])
    )
    assert first.split() == ["10", "0", "True"]
    assert second.split() == ["10", "1", "False", "7"]


def test_kernels_run_with_nowhere_to_cache_them(tmp_path):
    """The user may be root, so a file stands where each folder would be."""
    (program := tmp_path / "program.py").write_text(MODULE)
    (tmp_path / "__pycache__").touch()
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"HOME": os.devnull}
    done = subprocess.run([sys.executable, program], env=environment, capture_output=True)
    assert done.stdout.split()[:2] == [b"10", b"0"], done.stderr
    assert done.stderr.count(b"set NUMBA_CACHE_DIR") == 1


def test_ranks_that_compile_different_signatures_at_once_do_not_mix_them_up(tmp_path):
    """One writes the index last, and the other its code."""
    (program := tmp_path / "program.py").write_text(
        "import sys\n"
        "from spanmem.device.kernels.intrinsics import kernel\n"
        "twice = kernel(lambda x: x + x)\n"
        "print(twice(1.25 if sys.argv[1] == 'float' else 3), len(twice.stats.cache_hits))\n"
    )

    def run(kind, cache):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        return subprocess.check_output([sys.executable, program, kind], env=environment).split()

    assert (run("float", "ours"), run("int", "theirs")) == ([b"2.5", b"0"], [b"6", b"0"])
    (code,) = tmp_path.glob("theirs/*/*.nbc")
    code.replace(tmp_path / "ours" / code.parent.name / code.name)
    assert run("float", "ours") == [b"2.5", b"1"]
