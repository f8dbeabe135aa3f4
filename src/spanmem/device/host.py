"""Finds how many CPUs and how much memory this process is allowed."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def _cgroup_files(controller: str, v1: str, v2: str, root: Path) -> Iterator[Path]:
    """Yield the limit files of this process's cgroup and of those above, which bind it too."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = mount / folder / (v1 if controllers else v2)
            if os.access(file, os.R_OK):
                yield file


def memory_bytes(root: Path = Path("/")) -> int:
    """Return the machine's memory, or its cgroup's limit where that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_files("memory", "memory.limit_in_bytes", "memory.max", root):
        if (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def core_count(root: Path = Path("/")) -> int:
    """Return how many cores this process can keep busy, given its affinity and CPU quota."""
    limits = [len(os.sched_getaffinity(0))]
    for file in _cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.max", root):
        quota, _, period = file.read_text().strip().partition(" ")
        if quota.isdigit():
            period = period or file.with_name("cpu.cfs_period_us").read_text()
            limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def cpus_near(near: frozenset[int]) -> frozenset[int]:
    """Return the allowed CPUs among those near a GPU, or all allowed ones if none is near."""
    allowed = frozenset(os.sched_getaffinity(0))
    return (allowed & near) or allowed
