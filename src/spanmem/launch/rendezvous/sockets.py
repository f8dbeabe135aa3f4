"""A `Meeting` at which rank 0 has a connection to each of the others."""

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

_CALL_SECONDS = 5.0
_POLL_SECONDS = 0.05


class SocketRendezvous:
    """``address`` is the one from which this rank reached another host, if it did."""

    def __init__(self, rank: int, size: int, settings: Settings) -> None:
        raise_descriptor_limit(size)
        self.rank, self.size, self.secret = rank, size, b""
        self.address: str | None = None
        self._settings, self._patience = settings, settings.startup_timeout
        self._deadline = time.monotonic() + self._patience
        self._lines: dict[int, socket.socket] = {}

    def meet_on_this_host(self, identity: object) -> None:
        """Rank 0 hands the secret to processes that the kernel says are this user's."""
        name = unix.socket_name("rendezvous", identity, self.size)
        if self.rank:
            try:
                line = self._lines[0] = unix.dial(name, self._patience)
                line.sendall(self.rank.to_bytes(4))
                self.secret = receive_exactly(line, SECRET_BYTES, self._patience)
            except OSError:
                raise self._late(0) from None
            return
        self.secret = new_secret()
        with unix.listen(name) as listener:
            while missing := {*range(1, self.size)} - self._lines.keys():
                try:
                    listener.settimeout(max(self._deadline - time.monotonic(), 1e-3))
                    line = listener.accept()[0]
                except TimeoutError:
                    raise self._shared(self._late(min(missing))) from None
                with contextlib.ExitStack() as undo, contextlib.suppress(OSError):
                    undo.enter_context(line)
                    if unix.is_same_user(line):
                        rank = int.from_bytes(receive_exactly(line, 4, _CALL_SECONDS))
                        if rank in missing:
                            line.sendall(self.secret)
                            self._lines[rank] = line
                            undo.pop_all()

    def meet_across_hosts(self, board: AddressStore) -> None:
        """Rank 0 posts where it listens, and a token from which the secret follows."""
        with contextlib.closing(board):
            (self._answer if self.rank else self._invite)(board, tcp.Tls.of(self._settings))
        for line in self._lines.values():
            if (ours := line.getsockname()[0]) != line.getpeername()[0]:
                self.address = ours.removeprefix("::ffff:")

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            self._say(0, value)
            values, failure = self._hear(0, 2 * self._patience)
            if failure:
                raise RankFailed(*failure)
            return list(values)
        try:
            values = [value, *(self._hear(rank, self._patience) for rank in range(1, self.size))]
        except RankFailed as error:
            raise self._shared(error) from None
        for rank in self._lines:
            self._say(rank, [values, None])
        return values

    def close(self) -> None:
        for line in self._lines.values():
            line.close()

    def _invite(self, board: AddressStore, tls: tcp.Tls | None) -> None:
        interface, token = self._settings.interface, secrets.token_hex(SECRET_BYTES)
        self.secret = self._secret_from(token)
        addresses = hosts.addresses(interface) or [hosts.LOOPBACK]
        listener = tcp.listen(addresses[0] if interface or len(addresses) == 1 else "")
        port = listener.getsockname()[1]
        endpoint = Endpoint(listener, self.size, self.secret, self._patience, tls)
        with contextlib.closing(endpoint):
            board.post(json.dumps([addresses, port, token]))
            for rank in range(1, self.size):
                with contextlib.suppress(ConnectionError):
                    self._lines[rank] = endpoint.accept(rank, 0, self._deadline - time.monotonic())
        if missing := {*range(1, self.size)} - self._lines.keys():
            raise self._shared(self._late(min(missing)))

    def _answer(self, board: AddressStore, tls: tcp.Tls | None) -> None:
        """The board is read again after each try, since it may show an earlier job's notice.

        That rank 0 turned this rank away says more than its silence later or at another address.
        """
        trouble, refused_token = f"nothing came to {board}", None
        while time.monotonic() < self._deadline:
            try:
                addresses, port, token = json.loads(board.read() or '[[], 0, ""]')
            except RankFailed:
                if refused_token is None:
                    raise
                break
            self.secret = self._secret_from(token)
            for address in addresses:
                try:
                    line = open_connection(
                        (address, port), self.secret, tls, _CALL_SECONDS, self.rank
                    )
                    tcp.tune(line, self._patience)
                    self._lines[0] = line
                    return
                except OSError as error:
                    words = f"{address}, port {port}: {error}"
                    if isinstance(error, ssl.SSLCertVerificationError):
                        raise RankFailed(0, f"is not trusted ({words})") from None
                    if isinstance(error, ssl.SSLError) or type(error) is ConnectionError:
                        trouble = f"{words}; are the secret and the TLS files alike?"
                        refused_token = token
                    elif token != refused_token:
                        trouble, refused_token = words, None
            time.sleep(_POLL_SECONDS)
        raise RankFailed(0, f"{self._late(0).reason} ({trouble})")

    def _secret_from(self, token: str) -> bytes:
        return hmac.digest((self._settings.secret or "").encode(), token.encode(), "sha256")

    def _late(self, rank: int) -> RankFailed:
        return RankFailed(rank, f"{NOT_JOINED} within {self._patience:g} s")

    def _shared(self, failure: RankFailed) -> RankFailed:
        for rank in self._lines:
            self._say(rank, [None, [failure.rank, failure.reason]])
        return failure

    def _say(self, rank: int, value: Any) -> None:
        data = json.dumps(value).encode()
        with contextlib.suppress(OSError):  # hearing will find the loss
            self._lines[rank].settimeout(self._patience)
            self._lines[rank].sendall(len(data).to_bytes(4) + data)

    def _hear(self, rank: int, patience: float) -> Any:
        line = self._lines[rank]
        try:
            length = int.from_bytes(receive_exactly(line, 4, patience))
            return json.loads(receive_exactly(line, length, patience))
        except TimeoutError:
            raise RankFailed(rank, f"did not start within {self._patience:g} s") from None
        except OSError:
            raise RankFailed(rank, "died while it was starting") from None
