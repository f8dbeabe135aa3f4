"""Which ranks share a host, and the address at which other hosts can reach this one."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def host_id() -> str:
    """Equal for processes that can use each other's Unix sockets, and so share memory."""
    return f"{boot_id()} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"


def addresses(interface: str | None = None) -> list[str]:
    """Those of one interface, or else all that lead off this host. The likeliest is first."""
    known, states = psutil.net_if_addrs(), psutil.net_if_stats()
    found = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in known.items()
        if name == interface or not (interface or (name in states and not states[name].isup))
        for entry in entries
        if entry.family == family and "%" not in entry.address
    ]
    if interface:
        if not found:
            raise ValueError(
                f"{socket.gethostname()} has no interface {interface!r} with an address; "
                f"it has {', '.join(known)}"
            )
        return found
    named = None
    with contextlib.suppress(OSError):
        named = socket.gethostbyname(socket.gethostname())
    return sorted((a for a in found if not is_loopback(a)), key=lambda address: address != named)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def address_towards(other: str) -> str | None:
    """Ours on the route to another address, if there is one. Nothing is sent."""
    family = socket.AF_INET6 if ":" in other else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((other, 9))
        return str(probe.getsockname()[0])
    return None
