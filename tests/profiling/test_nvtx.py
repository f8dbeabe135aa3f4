"""Spans as NVTX ranges, seen by a small tool that stands in for Nsight."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BY_HAND = """
from spanmem.profiling import nvtx
from spanmem.stats import Recorder

nvtx.enable_under_nsight(recorder := Recorder())
nvtx.enable_under_nsight(recorder)
with recorder.phase("insert"), recorder.span("read", "caf\\udce9\\0.csv"):
    pass
"""
IN_A_JOB = """
import spanmem as sm

def job(ctx):
    with sm.Shuffler(2) as shuffler:
        shuffler.insert({"k": [1, 2]}, "k")
        shuffler.finish()

sm.run(job, device="cuda", ranks=1, device_memory="64MiB", host_memory="64MiB")
"""


@pytest.fixture(scope="module")
def ranges_of(tmp_path_factory):
    folders = (Path(entry, "nvidia").glob("*/include/nvtx3") for entry in sys.path)
    headers = next((path for found in folders for path in found), None)
    if not (importlib.util.find_spec("cupy") and headers and shutil.which("cc")):
        pytest.skip("this needs CuPy, nvidia-nvtx and a C compiler")
    tool, source = (
        tmp_path_factory.mktemp("nvtx") / "tool.so",
        Path(__file__).parent / "nvtx_tool.c",
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers.parent, source, "-o", tool], check=True)
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(tool)}
    return lambda code: subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    ).splitlines()


def test_a_tool_sees_each_span_once(ranges_of):
    assert ranges_of(BY_HAND) == ["push insert", r"push read: caf\xe9\x00.csv", "pop", "pop"]


@pytest.mark.gpu
def test_a_tool_sees_a_job_that_is_not_profiled(ranges_of):
    lines = ranges_of(IN_A_JOB)
    assert {"push insert", "push finish"} <= set(lines)
    assert lines.count("pop") == sum(line.startswith("push") for line in lines)
