"""A `Rendezvous` over sockets, for ranks that torchrun, Slurm or ``spanmem run`` started."""

import contextlib
import hmac
import json
import secrets
import socket
import ssl
import time
from typing import Any

from spanmem.comm import hosts
from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.authentication import SECRET_BYTES, new_secret, receive_exactly
from spanmem.comm.transports.endpoint import Endpoint, open_connection
from spanmem.comm.transports.sockets import raise_descriptor_limit
from spanmem.config import Settings
from spanmem.errors import RankFailed
from spanmem.launch.rendezvous.address_stores import NOT_JOINED, AddressStore

_HANDSHAKE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_NUMBER_BYTES = 4  # of a rank, or of a message's length


class SocketRendezvous:
    """A `Rendezvous` in which rank 0 has a connection to each other rank, and relays JSON.

    Unless the job has one rank, all ranks first call `meet_on_this_host` or `meet_across_hosts`.
    """

    def __init__(self, rank: int, size: int, settings: Settings) -> None:
        raise_descriptor_limit(size)
        self.rank = rank
        self.size = size
        self.secret = b""
        self.address: str | None = None
        """The address from which this rank reached another host, if it did."""
        self._settings = settings
        self._timeout = settings.startup_timeout
        self._deadline = time.monotonic() + self._timeout
        self._connections: dict[int, socket.socket] = {}

    def meet_on_this_host(self, identity: object) -> None:
        """Connect through a Unix socket that is named after the job's ``identity``.

        Rank 0 hands the secret only to processes that the kernel says are this user's.
        """
        name = unix.socket_name("rendezvous", identity, self.size)
        if self.rank == 0:
            self._accept_on_this_host(name)
        else:
            self._connect_on_this_host(name)

    def meet_across_hosts(self, store: AddressStore) -> None:
        """Connect over TCP, and close ``store``.

        Rank 0 posts there where it listens, and a token from which all derive the secret.
        """
        with contextlib.closing(store):
            tls = tcp.Tls.of(self._settings)
            if self.rank == 0:
                self._accept_across_hosts(store, tls)
            else:
                self._connect_across_hosts(store, tls)
        for connection in self._connections.values():
            own_address = connection.getsockname()[0]
            if own_address != connection.getpeername()[0]:
                self.address = own_address.removeprefix("::ffff:")

    def gather(self, value: Any) -> list[Any]:
        if self.rank != 0:
            self._send(0, value)
            # Rank 0 may itself wait a whole timeout for another rank.
            reply = self._receive(0, 2 * self._timeout)
            if "failed_rank" in reply:
                raise RankFailed(reply["failed_rank"], reply["reason"])
            return list(reply["values"])

        values = [value]
        try:
            values += [self._receive(rank, self._timeout) for rank in range(1, self.size)]
        except RankFailed as failure:
            raise self._announce(failure) from None
        for rank in self._connections:
            self._send(rank, {"values": values})
        return values

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _accept_on_this_host(self, name: str) -> None:
        self.secret = new_secret()
        with unix.listen(name) as listener:
            while missing := self._missing_ranks():
                try:
                    listener.settimeout(max(self._deadline - time.monotonic(), 1e-3))
                    connection, _ = listener.accept()
                except TimeoutError:
                    raise self._announce(self._timed_out(min(missing))) from None
                with contextlib.ExitStack() as if_refused, contextlib.suppress(OSError):
                    if_refused.enter_context(connection)
                    if not unix.is_same_user(connection):
                        continue
                    greeting = receive_exactly(connection, _NUMBER_BYTES, _HANDSHAKE_SECONDS)
                    rank = int.from_bytes(greeting)
                    if rank in missing:
                        connection.sendall(self.secret)
                        self._connections[rank] = connection
                        if_refused.pop_all()

    def _connect_on_this_host(self, name: str) -> None:
        try:
            connection = unix.dial(name, self._timeout)
            self._connections[0] = connection
            connection.sendall(self.rank.to_bytes(_NUMBER_BYTES))
            self.secret = receive_exactly(connection, SECRET_BYTES, self._timeout)
        except OSError:
            raise self._timed_out(0) from None

    def _accept_across_hosts(self, store: AddressStore, tls: tcp.Tls | None) -> None:
        token = secrets.token_hex(SECRET_BYTES)
        self.secret = self._derive_secret(token)
        interface = self._settings.interface
        addresses = hosts.addresses(interface) or [hosts.LOOPBACK]
        listener = tcp.listen(addresses[0] if interface or len(addresses) == 1 else "")
        port = listener.getsockname()[1]
        endpoint = Endpoint(listener, self.size, self.secret, self._timeout, tls)
        with contextlib.closing(endpoint):
            store.post(json.dumps([addresses, port, token]))
            for rank in range(1, self.size):
                with contextlib.suppress(ConnectionError):
                    seconds_left = self._deadline - time.monotonic()
                    self._connections[rank] = endpoint.accept(rank, 0, seconds_left)
        if missing := self._missing_ranks():
            raise self._announce(self._timed_out(min(missing)))

    def _connect_across_hosts(self, store: AddressStore, tls: tcp.Tls | None) -> None:
        """Try each of rank 0's addresses until one accepts, or the time is up.

        The store is read again after each round, since it may hold an earlier job's address. If
        rank 0 refused this rank, the error says that, rather than that rank 0 was silent later or
        at another address.
        """
        problem = f"nothing came to {store}"
        refused_token = None
        while time.monotonic() < self._deadline:
            try:
                posted = store.read()
            except RankFailed:
                if refused_token is None:
                    raise
                break
            addresses, port, token = json.loads(posted) if posted else ([], 0, "")
            self.secret = self._derive_secret(token)
            for address in addresses:
                try:
                    connection = open_connection(
                        (address, port), self.secret, tls, _HANDSHAKE_SECONDS, self.rank
                    )
                    tcp.tune(connection, self._timeout)
                    self._connections[0] = connection
                    return
                except OSError as error:
                    detail = f"{address}, port {port}: {error}"
                    if isinstance(error, ssl.SSLCertVerificationError):
                        raise RankFailed(0, f"is not trusted ({detail})") from None
                    if isinstance(error, ssl.SSLError) or type(error) is ConnectionError:
                        problem = f"{detail}; are the secret and the TLS files alike?"
                        refused_token = token
                    elif token != refused_token:
                        problem = detail
                        refused_token = None
            time.sleep(_POLL_SECONDS)
        raise RankFailed(0, f"{self._timed_out(0).reason} ({problem})")

    def _missing_ranks(self) -> set[int]:
        return set(range(1, self.size)) - self._connections.keys()

    def _derive_secret(self, token: str) -> bytes:
        return hmac.digest((self._settings.secret or "").encode(), token.encode(), "sha256")

    def _timed_out(self, rank: int) -> RankFailed:
        return RankFailed(rank, f"{NOT_JOINED} within {self._timeout:g} s")

    def _announce(self, failure: RankFailed) -> RankFailed:
        """Send a failure to the connected ranks, whose `gather` then raises it, and return it."""
        for rank in self._connections:
            self._send(rank, {"failed_rank": failure.rank, "reason": failure.reason})
        return failure

    def _send(self, rank: int, value: Any) -> None:
        data = json.dumps(value).encode()
        connection = self._connections[rank]
        with contextlib.suppress(OSError):  # the next `_receive` will report the loss
            connection.settimeout(self._timeout)
            connection.sendall(len(data).to_bytes(_NUMBER_BYTES) + data)

    def _receive(self, rank: int, timeout: float) -> Any:
        connection = self._connections[rank]
        try:
            length = int.from_bytes(receive_exactly(connection, _NUMBER_BYTES, timeout))
            return json.loads(receive_exactly(connection, length, timeout))
        except TimeoutError:
            raise RankFailed(rank, f"did not start within {self._timeout:g} s") from None
        except OSError:
            raise RankFailed(rank, "died while it was starting") from None
