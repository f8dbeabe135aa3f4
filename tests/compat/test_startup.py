"""The drop-in's names, the launch agents that the shared program does not use, and the loaders."""

import argparse
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.workers import needs

torch = pytest.importorskip("torch")

from spanmem.compat import wholegraph as wg  # noqa: E402
from tests.compat.test_program import DROPIN, environment, on_spanmem  # noqa: E402

OWN_GROUP = """
import argparse, torch
import pylibwholegraph.torch as wg
from pylibwholegraph.torch import comm, embedding, graph_structure, initialize, tensor, utils
from pylibwholegraph.torch.distributed_launch import is_main_process
from spanmem.compat import wholegraph

def main():
    rank, size = wg.get_rank(), wg.get_world_size()
    initialize.init(rank, size, wg.get_local_rank(), wg.get_local_size())
    torch.distributed.init_process_group("gloo")
    everyone = comm.get_global_communicator()
    x = tensor.create_wholememory_tensor(everyone, "distributed", "cpu", [2], torch.int64, None)
    x.scatter(torch.tensor([rank + 5]), torch.tensor([1 - rank]))
    found = x.gather(torch.arange(2)).tolist()
    if is_main_process():
        print(found, [name for name in wholegraph.__all__ if not hasattr(wg, name)])
    wg.finalize()

wg.add_distributed_launch_options(parser := argparse.ArgumentParser())
wg.distributed_launch(parser.parse_args(), main)
"""


@pytest.mark.slow
@needs("mpi4py")
def test_under_mpi_with_the_programs_own_process_group():
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        pytest.skip("the mpich package is not installed")
    command = [mpiexec, "-n", "2", sys.executable, "-c", OWN_GROUP]
    assert subprocess.check_output(command, env=environment(**on_spanmem("cpu"))) == b"[6, 5] []\n"


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "finalizes"), [(1, 1), (2, 0)])
def test_torchs_process_group_stands_in_for_init(device, ranks, finalizes):
    script, variables = (
        Path(__file__).with_name("without_init.py"),
        environment(**on_spanmem(device)),
    )
    command = ["timeout", "120", sys.executable, script]
    processes = [
        subprocess.Popen(
            [*command, *map(str, (rank, ranks, finalizes))], env=variables, stdout=subprocess.PIPE
        )
        for rank in range(ranks)
    ]
    printed = [process.communicate()[0].splitlines()[-1:] for process in processes]
    assert printed == [[b"done"]] * ranks
    assert [process.returncode for process in processes] == [0] * ranks


@needs("hatchling")
def test_the_dropins_wheel_has_every_module():
    builder = importlib.import_module("hatchling.builders.wheel").WheelBuilder(str(DROPIN))
    sources = {str(path.relative_to(DROPIN / "src")) for path in DROPIN.glob("src/**/*.py")}
    assert {file.distribution_path for file in builder.recurse_included_files()} == sources


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--launch-agent srun", "choose from mpi, pytorch, spawn"),
        ("--launch-agent pytorch --launch-env-name-local-rank NOT_SET", "NOT_SET is not set"),
        ("--launch-agent spawn --local-size 0", "--local-size must be at least 1"),
    ],
)
def test_launch_flags_that_are_wrong(flags, words):
    wg.add_distributed_launch_options(parser := argparse.ArgumentParser())
    with pytest.raises(ValueError, match=words):
        wg.distributed_launch(parser.parse_args(flags.split()), pytest.fail)


def test_loaders_share_out_the_training_nodes():
    ids = {"train": np.arange(11), "valid": np.arange(20, 25), "test": np.arange(0)}
    given = {f"{part}_idx": some for part, some in ids.items()}
    given |= {f"{part}_label": some * 2.0 for part, some in ids.items()}
    train, valid, _ = wg.create_node_classification_datasets(given)
    shares = [[*wg.get_train_dataloader(train, 3, replica_id=n, num_replicas=2)] for n in range(2)]
    assert [[len(nodes) for nodes, _ in share] for share in shares] == [[3, 2]] * 2
    nodes, labels = (torch.cat(each) for each in zip(*shares[0], *shares[1], strict=True))
    assert (len(nodes.unique()), labels.dtype) == (10, torch.int64)
    assert torch.equal(labels, 2 * nodes)
    batches = [nodes.tolist() for nodes, _ in wg.get_valid_test_dataloader(valid, 3)]
    assert batches == [[20, 21, 22], [23, 24]]
