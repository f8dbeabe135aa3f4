"""Hands jobs to a peer that runs in a child process.

A job is a line of JSON. The child answers with a line for each measurement, and then an empty one.
It also writes an empty line once it has started.
"""

import atexit
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


class PeerProcess:
    """One child for the whole run, started again only after a job has killed it."""

    def __init__(
        self, name: str, module: str, environment: Mapping[str, str] | None = None
    ) -> None:
        self._name = name
        self._command = [sys.executable, "-m", module]
        self._environment = environment
        self._child: subprocess.Popen[str] | None = None
        self._starts = True
        atexit.register(self._stop)

    def run(self, job: str, options: dict[str, Any]) -> list[Any]:
        """The measurements that it finished."""
        if self._starts and not self._child:
            pipe = subprocess.PIPE
            self._child = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, text=True, env=self._environment
            )
            self._read()
            self._starts = self._child is not None
        if not self._child:
            return []
        print(json.dumps([job, options]), file=self._child.stdin, flush=True)
        return self._read()

    def _read(self) -> list[Any]:
        found = []
        for line in self._child.stdout:
            if line == "\n":
                return found
            if line.endswith("\n"):
                found.append(json.loads(line))
        print(f"{self._name} ended with status {self._stop()}", file=sys.stderr)
        return found

    def _stop(self) -> int | None:
        child, self._child = self._child, None
        if child:
            child.communicate()
        return child and child.returncode
