"""Tells which ranks share a host, and at which address other hosts can reach this one."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

LOOPBACK = "127.0.0.1"


def boot_id() -> str:
    """Return the kernel's id for this boot, which containers on one machine share."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def host_id() -> str:
    """Return an id that is equal for processes that can use each other's Unix sockets.

    Only such processes can share memory, since they pass its descriptors over those sockets.
    """
    network_namespace = os.stat("/proc/self/ns/net").st_ino
    return f"{boot_id()} {network_namespace} {os.geteuid()}"


def addresses(interface: str | None = None) -> list[str]:
    """Return the addresses of one interface, or else all those that lead off this host.

    The one that other hosts are likeliest to reach comes first.
    """
    import psutil  # which a job on one host does not wait for

    interfaces = psutil.net_if_addrs()
    if interface:
        names = [interface]
    else:
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
        names = [name for name in interfaces if name not in down]
    entries = [entry for name in names for entry in interfaces.get(name, ())]
    found = [entry.address for entry in entries if entry.family == socket.AF_INET]
    found += [entry.address for entry in entries if entry.family == socket.AF_INET6]
    found = [address for address in found if "%" not in address]  # "%" marks a link-local one
    if interface:
        if not found:
            raise ValueError(
                f"{socket.gethostname()} has no interface {interface!r} with an address; "
                f"it has {', '.join(interfaces)}"
            )
        return found
    of_hostname = None
    with contextlib.suppress(OSError):
        of_hostname = socket.gethostbyname(socket.gethostname())
    external = [address for address in found if not is_loopback(address)]
    return sorted(external, key=lambda address: address != of_hostname)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_towards(other: str) -> str | None:
    """Return this host's address on the route to another, if there is a route. Nothing is sent."""
    family = socket.AF_INET6 if ":" in other else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((other, 9))
        return str(probe.getsockname()[0])
    return None
