"""Hands jobs to the process that runs WholeGraph."""

import functools
import sys
from typing import Any

from benchmarks.peer_process import PeerProcess

_peer = PeerProcess("WholeGraph", "benchmarks.wholegraph_peer")


@functools.cache
def theirs(name: str, job: str, **options: Any) -> list[tuple[float, str, list[Any]]]:
    """The seconds, setting and answer of each measurement."""
    found = [(seconds, name + note, answer) for note, seconds, answer in _peer.run(job, options)]
    for seconds, setting, _ in found:
        print(f"WholeGraph {setting}, {options}: {seconds * 1e3:.3f} ms", file=sys.stderr)
    return found
