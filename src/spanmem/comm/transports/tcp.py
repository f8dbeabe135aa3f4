"""Connections between hosts: TCP, and TLS on it."""

import math
import socket
import ssl
from dataclasses import dataclass

from spanmem.config import Settings


@dataclass(frozen=True)
class Tls:
    """A rank's TLS contexts, for the connections that it accepts and for those that it opens."""

    listening: ssl.SSLContext
    calling: ssl.SSLContext

    @classmethod
    def of(cls, settings: Settings) -> "Tls | None":
        """Load the files that the settings name, or return None if they name none.

        As in Dask, each end needs a certificate from the authority, under any name.
        """
        authority, cert, key = settings.tls_ca_file, settings.tls_cert, settings.tls_key
        if not (authority or cert or key):
            return None
        if not (authority and cert):
            raise ValueError("TLS needs both tls_ca_file and tls_cert")
        listening = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        calling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for context in (listening, calling):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(authority)
                context.load_cert_chain(cert, key)
            except OSError as error:
                files = ", ".join(filter(None, (authority, cert, key)))
                raise ValueError(f"cannot load the TLS files {files} as PEM: {error}") from None
        return cls(listening=listening, calling=calling)


def listen(address: str) -> socket.socket:
    """Listen on a port that the system chooses. The address "" stands for all of this host's."""
    dual_stack = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual_stack or ":" in address else socket.AF_INET
    return socket.create_server(
        (address, 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack
    )


def new_socket(address: str, tls: Tls | None, timeout: float) -> socket.socket:
    """Return a socket that is ready to connect to an address."""
    connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    connection.settimeout(timeout)
    tune(connection, timeout)
    return tls.calling.wrap_socket(connection) if tls else connection


def tune(connection: socket.socket, timeout: float) -> None:
    """Make a socket send short messages at once, and raise an error if its path goes dead.

    The system takes longer to give up than heartbeats do, because they can tell who is at fault.
    """
    seconds = min(math.ceil(timeout), 3600)
    give_up_milliseconds = 3000 * max(seconds, 10)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, give_up_milliseconds)
