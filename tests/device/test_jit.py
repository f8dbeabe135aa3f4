import os
import subprocess
import sys

MODULE = """
import sys
import numpy as np
from spanmem.device.pointers import kernel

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
