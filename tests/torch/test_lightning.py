import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fit_is_saved_and_resumed_as_with_torchs_embedding(device, ranks, tmp_path):
    launcher = [HERE.parent / "loopback_torchrun.py", f"--nproc-per-node={ranks}"] * (ranks > 1)
    command = [sys.executable, *launcher, HERE / "lightning_fit.py", device, tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONSAFEPATH": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count(f"resumed alike on {ranks}") == ranks
