"""Checks the options that say where the scheduler is, and where workers listen."""

from typing import Any

import dask
from distributed.deploy.cluster import Cluster
from distributed.utils import parse_ports


def scheduler_address(scheduler: Any, scheduler_file: Any) -> str | None:
    """Return the scheduler's address, or None if it is to be read from ``scheduler_file``."""
    if isinstance(scheduler, Cluster):
        scheduler = scheduler.scheduler_address
    if str(scheduler).startswith("-"):
        raise ValueError(f"there is no option {scheduler}, and an address cannot start with '-'")
    if scheduler_file:
        return None
    address = scheduler or dask.config.get("scheduler-address", None)
    if not address:
        raise ValueError(
            "no scheduler specified; give its address, a scheduler file, or Dask's "
            "scheduler-address setting"
        )
    if not isinstance(address, str):
        raise TypeError(f"the scheduler must be an address or a cluster, not {address!r}")
    return address


def check_addresses(
    host: Any, interface: Any, listen: Any, contact: Any, port: Any, workers: int
) -> None:
    """Raise if the options that say where workers listen contradict each other."""
    if host and interface:
        raise ValueError("host and interface both say where to listen; drop one")
    if listen and (host or interface or port):
        raise ValueError("listen_address replaces host, interface and worker_port; drop those")
    if contact and not listen:
        raise ValueError("contact_address needs listen_address, the address that it forwards to")
    if listen and workers > 1:
        raise ValueError(
            f"{workers} workers cannot share one listen_address; give host and a range for "
            "worker_port, or start one for each GPU with CUDA_VISIBLE_DEVICES"
        )


def ports_for(given: Any, workers: int) -> list[Any]:
    """Return the ports that each worker may try, from a ``worker_port`` such as "9000:9010".

    Each has a first choice of its own, and then may try those that are nobody's first choice.
    """
    ports = parse_ports(given or 0)
    if ports == [0]:
        return [0] * workers
    if len(ports) < workers:
        raise ValueError(
            f"not enough ports in worker_port for {workers} workers; give a range such as "
            f"{ports[0]}:{(ports[0] or 0) + workers - 1}"
        )
    first_choices, spares = ports[:workers], ports[workers:]
    return [[port, *spares] for port in first_choices]
