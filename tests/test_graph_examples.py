import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch_geometric")

from examples import graphsage, link_prediction

pytestmark = pytest.mark.slow

TORCHRUN = Path(__file__).with_name("loopback_torchrun.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@pytest.fixture
def alone(device, monkeypatch, capsys):
    """Gives the score that an example prints. In this process, which has imported PyG already."""

    def run(example, *arguments):
        example.main(*arguments)
        return float(capsys.readouterr().out.split()[-1])

    monkeypatch.setenv("SPANMEM_DEVICE", device)
    return run


@pytest.fixture
def under_torchrun(device):
    """The same on two ranks, which DDP keeps in step."""

    def run(example, *arguments):
        environment = os.environ | LOOPBACK | {"SPANMEM_DEVICE": device, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, TORCHRUN, "--nproc-per-node=2", example.__file__, *arguments]
        return float(subprocess.check_output(command, env=environment, text=True).split()[-1])

    return run


@pytest.fixture(params=["alone", pytest.param("under_torchrun", marks=pytest.mark.exhaustive)])
def score_of(request, device):
    return request.getfixturevalue(request.param)


def test_graphsage_on_cora(score_of, public_data):
    assert score_of(graphsage, public_data / "cora") >= 0.78


@pytest.mark.exhaustive
def test_graphsage_makes_up_a_graph_and_learns_from_its_edges(alone):
    """A node's own features would give about 0.55."""
    assert alone(graphsage) > 0.9


@pytest.mark.exhaustive
def test_link_prediction(score_of):
    assert score_of(link_prediction) > 0.85
