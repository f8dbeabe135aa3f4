"""spanmem is not on PyPI, so a command that asks pip for it by name might get anything."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from spanmem.device import discovery

ROOT = Path(__file__).parents[1]
BY_NAME = re.compile(r"pip install (?:[^`\n]* )?['\"]?spanmem(?!\.)|['\"`]spanmem\[")


def test_nothing_asks_pip_for_spanmem_by_name():
    patterns = ["*.md", "dropin/*.md", "docs/**/*.md"]
    patterns += [f"{folder}/**/*.py" for folder in ("src", "dropin", "examples", "benchmarks")]
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert BY_NAME.search("run pip install 'spanmem[mpi]'") and ROOT / "README.md" in paths
    assert [str(path) for path in paths if BY_NAME.search(path.read_text())] == []


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_cure_for_a_gpu_is_what_its_extra_installs(cuda, monkeypatch):
    monkeypatch.setattr(discovery, "cuda_major", lambda: cuda)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["optional-dependencies"][f"cuda{cuda}"]
    assert shlex.split(discovery.install_command()) == ["pip", "install", *wanted]
