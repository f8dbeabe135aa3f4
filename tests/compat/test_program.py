"""One program gives the same on spanmem, through the drop-in, as on the real WholeGraph."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workers import needs

torch = pytest.importorskip("torch")

from tests.compat import program  # noqa: E402

pytestmark = pytest.mark.slow

DROPIN = Path(__file__).parents[2] / "dropin"

# libwholegraph finds NCCL and RMM only if they are loaded already.
LOADED = """
import importlib.util, runpy, sys, torch
if importlib.util.find_spec("librmm"):
    importlib.import_module("librmm").load_library()
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def environment(**more):
    """For ranks that meet at a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    given |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return os.environ | given | {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"} | more


def on_spanmem(device):
    paths = ":".join(filter(None, [str(DROPIN / "src"), os.environ.get("PYTHONPATH")]))
    budgets = {"SPANMEM_DEVICE_MEMORY": "512MiB", "SPANMEM_HOST_MEMORY": "512MiB"}
    return {"PYTHONPATH": paths, "SPANMEM_DEVICE": device, **budgets}


class Run:
    """If a section ends the program, that is started again for the others."""

    def __init__(self, folder, device, ranks, start, variables):
        self.folder, self.ranks, self.deaths = folder, ranks, {}
        agent = ["--launch-agent", "spawn", "--local-size", str(ranks)]
        if ranks == 1:
            agent = ["--launch-agent", "pytorch"]
            variables |= {
                "RANK": "0",
                "WORLD_SIZE": "1",
                "LOCAL_RANK": "0",
                "LOCAL_WORLD_SIZE": "1",
            }
        left = list(program.SECTIONS)
        while left and len(self.deaths) < 5:
            command = ["timeout", "-s", "KILL", "120", sys.executable, *start, program.__file__]
            command += [folder, device, *left, *agent]
            done = subprocess.run(
                command, env=environment(**variables), capture_output=True, text=True
            )
            left = [name for name in left if name not in self.finished]
            if done.returncode or left:
                last_words = f"status {done.returncode}\n{(done.stdout + done.stderr)[-3000:]}"
                self.deaths[left.pop(0) if left else "finalize"] = last_words
            if not (folder / "library").exists():
                break

    def reports(self, section):
        return [torch.load(self.folder / f"{section}-{rank}.pt") for rank in range(self.ranks)]

    @property
    def finished(self):
        last = self.ranks - 1
        return [name for name in program.SECTIONS if (self.folder / f"{name}-{last}.pt").exists()]

    def troubles(self, library):
        if not self.deaths:
            assert (self.folder / "library").read_text() == library
        return [f"{name}: {words}" for name, words in self.deaths.items()]


def differences(section, report):
    """Only training may round."""
    assert report
    slack = 2e-6 if section.startswith("train") else 0
    for what, found, wanted in report:
        if torch.is_tensor(wanted):
            try:
                torch.testing.assert_close(found, wanted, rtol=slack, atol=10 * slack)
            except AssertionError as error:
                yield f"{section}, {what}: {error}"
        elif found != wanted:
            yield f"{section}, {what}: {found}, not {wanted}"


def assert_none(found):
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.fixture(scope="session")
def ours(tmp_path_factory):
    @functools.cache
    def run(device, ranks):
        return Run(tmp_path_factory.mktemp("ours"), device, ranks, [], on_spanmem(device))

    return run


@pytest.fixture(scope="session")
def theirs(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("theirs"), "cuda", 1, ["-c", LOADED], {})


@pytest.mark.parametrize(
    "ranks", [pytest.param(1, marks=pytest.mark.exhaustive), 2], ids="{}ranks".format
)
def test_spanmem_runs_it(ours, device, ranks):
    """One test for all sections, so that workers of xdist do not each run the program."""
    run = ours(device, ranks)
    reports = [(name, each) for name in run.finished for each in run.reports(name)]
    assert_none(run.troubles("spanmem") + [d for pair in reports for d in differences(*pair)])


@pytest.mark.gpu
@needs("pylibwholegraph")
class TestOnWholeGraph:
    def test_it_runs_to_the_end(self, theirs):
        assert_none(theirs.troubles("pylibwholegraph"))

    @pytest.mark.parametrize("section", program.SECTIONS)
    def test_it_gives_what_torch_and_spanmem_do(self, theirs, ours, section):
        assert section in theirs.finished
        (report,) = theirs.reports(section)
        assert_none([*differences(section, report)])
        pairs = zip(ours("cuda", 1).reports(section)[0], report, strict=True)
        both = [(f"spanmem's {our[0]}", our[1], their[1]) for our, their in pairs]
        assert_none([*differences(section, both)])
