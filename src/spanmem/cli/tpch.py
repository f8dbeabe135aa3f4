"""Generates TPC-H data with tpchgen-cli, for the demo, the tests and the benchmarks."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path


def generator() -> str | None:
    """Return the path of tpchgen-cli, if any. It may be in an environment that is not active."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    return shutil.which("tpchgen-cli", path=os.pathsep.join(folders))


def make(folder: Path, scale: float, *options: str) -> None:
    """Write TPC-H tables into a folder as Parquet. ``options`` go to tpchgen-cli."""
    program = generator()
    if not program:
        raise FileNotFoundError("tpchgen-cli is not installed; run pip install tpchgen-cli")
    command = [program, "parquet", "-s", f"{scale:g}", *options]
    done = subprocess.run([*command, "--output-dir", folder], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"tpchgen-cli failed: {done.stderr.strip()}")


def make_lineitem(folder: Path, scale: float) -> Path:
    """Write the lineitem table alone, and return its file."""
    make(folder, scale, "--tables", "lineitem")
    return folder / "lineitem.parquet"
