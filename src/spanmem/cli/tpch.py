"""TPC-H data from tpchgen-cli."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path


def generator() -> str | None:
    """It may be in an environment that has not been activated."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    return shutil.which("tpchgen-cli", path=os.pathsep.join(folders))


def make(folder: Path, scale: float, *options: str) -> None:
    if not (program := generator()):
        raise FileNotFoundError("tpchgen-cli is not installed; run pip install tpchgen-cli")
    command = [program, "parquet", "-s", f"{scale:g}", *options]
    done = subprocess.run([*command, "--output-dir", folder], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"tpchgen-cli failed: {done.stderr.strip()}")


def make_lineitem(folder: Path, scale: float) -> Path:
    make(folder, scale, "--tables", "lineitem")
    return folder / "lineitem.parquet"
