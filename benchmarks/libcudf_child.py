"""Hands jobs to the process that runs libcudf.

That finds ``pylibcudf`` in the folder that ``BENCHMARK_LIBCUDF`` names, or else among the
installed packages. A folder keeps cuDF's own nvCOMP and Polars off the path of the other cases.
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import Result, agree, installed
from benchmarks.peer_process import PeerProcess


def peer_environment(module: str) -> dict[str, str] | None:
    """Return the variables of a process that imports one of cuDF's modules, if that is here."""
    folder = os.environ.get("BENCHMARK_LIBCUDF")
    if not (folder or installed(module)):
        return None
    cores = len(os.sched_getaffinity(0))
    environment = os.environ | {"KVIKIO_COMPAT_MODE": "on", "KVIKIO_NTHREADS": str(cores)}
    if folder:
        paths = [folder, environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # libcudf needs the linker that it was built with, and the system's may be older.
        for linker in Path(folder).glob("nvidia/*/lib/libnvJitLink.so.*"):
            environment["LD_PRELOAD"] = str(linker)
    return environment


@functools.cache
def _peer() -> PeerProcess | None:
    environment = peer_environment("pylibcudf")
    return PeerProcess("libcudf", "benchmarks.libcudf_peer", environment) if environment else None


def beside_libcudf(ours_s: float, answer: object, job: str, **options: Any) -> Result:
    """Run a job of libcudf_peer.py, check its answers against ours, and take its best time."""
    peer = _peer()
    if peer is None:
        return Result(ours_s, "libcudf is not installed", None)
    found = peer.run(job, options)
    if not found:
        return Result(ours_s, "libcudf failed", None)
    for measured in found:
        print(f"{measured['name']}, {job}: {measured['seconds'] * 1e3:.2f} ms", file=sys.stderr)
        agree(answer, measured["answer"])
    best = min(found, key=lambda measured: measured["seconds"])
    return Result(ours_s, best["name"], best["seconds"])
