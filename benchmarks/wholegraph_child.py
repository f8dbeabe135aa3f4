"""Hands jobs to the process that runs WholeGraph."""

import atexit
import functools
import json
import subprocess
import sys
from typing import Any


class _Peer:
    """One child for the whole run, started again only after a job has killed it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[str] | None = None
        self._starts = True
        atexit.register(self._stop)

    def run(self, job: str, options: dict[str, Any]) -> list[Any]:
        """The measurements that it finished."""
        if self._starts and not self._child:
            command, pipe = [sys.executable, "-m", "benchmarks.wholegraph_peer"], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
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
        print(f"WholeGraph ended with status {self._stop()}", file=sys.stderr)
        return found

    def _stop(self) -> int | None:
        child, self._child = self._child, None
        if child:
            child.communicate()
        return child and child.returncode


_peer = _Peer()


@functools.cache
def theirs(name: str, job: str, **options: Any) -> list[tuple[float, str, list[Any]]]:
    """The seconds, setting and answer of each measurement."""
    found = [(seconds, name + note, answer) for note, seconds, answer in _peer.run(job, options)]
    for seconds, setting, _ in found:
        print(f"WholeGraph {setting}, {options}: {seconds * 1e3:.3f} ms", file=sys.stderr)
    return found
