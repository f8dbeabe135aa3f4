import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.soak import Fault
from benchmarks.soak.leaks import Readings
from benchmarks.soak.operations import KINDS, Write

pytestmark = pytest.mark.slow


def test_one_round(device):
    command = [sys.executable, "-m", "benchmarks.soak", "--seed", "2", "--rounds", "0", "0"]
    command += ["--ranks", "2", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "checked: 2 Shuffle, 1 Join, 1 Gather\nkilled in: 1 Shuffle\n" in done.stdout


def spoilt(result):
    """The same size, with one value or row in place of another."""
    if isinstance(result, list):
        return [*result[:-1], spoilt(result[-1])]
    if isinstance(result, pa.Table):
        return result.take([1, *range(1, len(result))])
    return result + np.eye(*result.shape, result.shape[1] - 1, result.dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_each_oracle_tells_right_from_wrong(ctx, kind, tmp_path):
    operation = kind(seed=3, ranks=1, nbytes=1 << 18, folder=tmp_path)
    result = operation.run(ctx, operation.inputs(0))
    operation.check([result])
    if kind is Write:
        first, second = sorted(tmp_path.glob("output/*.parquet"))[:2]
        first.write_bytes(second.read_bytes())
    with pytest.raises(Fault):
        operation.check([None if kind is Write else spoilt(result)])


def test_a_leak_is_growth_that_goes_on():
    def judge(name, values):
        readings = Readings("rank 0")
        for value in values:
            readings.add({name: value})
        readings.judge()

    judge("descriptors", [min(n, 15) + 50 * (n == 28) for n in range(30)])
    with pytest.raises(Fault, match="descriptors of rank 0 keep growing"):
        judge("descriptors", [n // 4 for n in range(30)])
    with pytest.raises(Fault, match="has 1 bytes in the host pool, not 0"):
        judge("bytes in the host pool", [0, 0, 1])
