"""Binds a rank to CPUs, memory and network cards that are near each other."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from spanmem.device import libc


@dataclass(frozen=True)
class NumaBinding:
    """What a rank is bound to. An empty field stays unbound, and a port reads ``mlx5_0:1``."""

    cpus: frozenset[int] = frozenset()
    node: int | None = None
    ports: tuple[str, ...] = ()

    @classmethod
    def around(
        cls, cpus: frozenset[int], kinds: Collection[str], root: Path = Path("/")
    ) -> "NumaBinding":
        """Return a binding near some CPUs, of those ``kinds`` among cpu, memory and network.

        CPUs on several NUMA nodes prefer none, which leaves each thread the one it runs on.
        """
        nodes = numa_nodes(cpus, root)
        return cls(
            cpus=cpus if "cpu" in kinds else frozenset(),
            node=nodes[0] if "memory" in kinds and len(nodes) == 1 else None,
            ports=infiniband_ports(nodes, root) if "network" in kinds else (),
        )

    def variables(self) -> dict[str, str]:
        """Return the environment variables that keep UCX and NCCL to the ports."""
        names = ",".join(self.ports)
        # Without the "=" NCCL matches prefixes, and takes mlx5_10 for mlx5_1.
        return {"UCX_NET_DEVICES": names, "NCCL_IB_HCA": f"={names}"} if names else {}

    def apply(self) -> list[str]:
        """Bind this thread and what it starts. Return what the system refused, and why."""
        refused = []
        if self.cpus:
            try:
                os.sched_setaffinity(0, self.cpus)
            except OSError as error:
                refused.append(f"CPUs {','.join(map(str, sorted(self.cpus)))} ({error.strerror})")
        if self.node is not None:
            try:
                libc.prefer_numa_node(self.node)
            except OSError as error:
                refused.append(f"the memory of NUMA node {self.node} ({error.strerror})")
        return refused


def share_of(cpus: Collection[int], rank: int, size: int) -> frozenset[int]:
    """Return a rank's contiguous run of CPUs. With fewer CPUs than ranks, they take turns."""
    ordered, count = sorted(cpus), len(cpus)
    if count < size:
        return frozenset([ordered[rank % count]])
    return frozenset(ordered[rank * count // size : (rank + 1) * count // size])


def numa_nodes(cpus: frozenset[int], root: Path = Path("/")) -> list[int]:
    """Return the NUMA nodes that have any of these CPUs."""
    nodes = []
    for file in (root / "sys/devices/system/node").glob("node[0-9]*/cpulist"):
        with contextlib.suppress(OSError, ValueError):
            if cpus & _parse_cpus(file.read_text()):
                nodes.append(int(file.parent.name.removeprefix("node")))
    return sorted(nodes)


def infiniband_ports(nodes: Collection[int], root: Path = Path("/")) -> tuple[str, ...]:
    """Return the active InfiniBand ports of the devices on these NUMA nodes."""
    ports = []
    for state in (root / "sys/class/infiniband").glob("*/ports/*/state"):
        port, device = state.parent, state.parents[2]
        with contextlib.suppress(OSError, ValueError):
            node = int((device / "device/numa_node").read_text())
            if node in nodes and "ACTIVE" in state.read_text().split():
                ports.append(f"{device.name}:{port.name}")
    return tuple(sorted(ports))


def _parse_cpus(text: str) -> set[int]:
    """Parse a list of CPUs as Linux writes it, such as ``0-3,8``."""
    spans = [span.partition("-") for span in text.strip().split(",") if span]
    return {cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)}
