"""Someone with a fresh virtual environment, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import ROOT

TRIALS = Path(__file__).with_name("trials.py")
TORCH = "torch==2.13.0"  # as in .ci/run


class User:
    def __init__(self, home):
        self.home, self.venv = home, home / "venv"
        ours = Path(sys.executable).parent
        path = [str(self.venv / "bin"), *(p for p in os.get_exec_path() if Path(p) != ours)]
        leaks = ("PYTHON", "PYTEST_", "SPANMEM_", "NUMBA_", "VIRTUAL_ENV", "MAKE")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(leaks)}
        self.env |= {"PATH": os.pathsep.join(path), "SPANMEM_CACHE_DIR": str(home / "cache")}
        self.env["PIP_COMPILE"] = "false"  # little of what is installed is ever imported
        self.run(sys.executable, "-m", "venv", self.venv)

    def run(self, *command, cwd=None):
        """Its output, once it has succeeded."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=cwd or self.home, env=self.env, **streams)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}"
        return done.stdout

    def shell(self, lines, cwd=None):
        return self.run("bash", "-ec", lines, cwd=cwd)

    def install(self, *requirements):
        self.run("pip", "install", "--quiet", *requirements)

    def borrow_kernels(self):
        """Those that Numba compiled in the checkout. It uses one only if its source is equal."""
        (site,) = self.venv.glob("lib/python*/site-packages")
        for kernel in (ROOT / "src").rglob("*.nb[ic]"):
            if (cache := site / kernel.parent.relative_to(ROOT / "src")).parent.exists():
                cache.mkdir(exist_ok=True)
                shutil.copy(kernel, cache)

    def attempt(self, trial, *arguments):
        """One function of trials.py."""
        script = shutil.copy(TRIALS, self.home)
        output = self.run("python", script, trial, *arguments)
        assert f"{trial} works" in output, output
