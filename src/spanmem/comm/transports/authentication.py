"""The challenge by which both ends of a connection prove that they know the job's secret."""

import hmac
import secrets
import socket
import time

SECRET_BYTES = 32
_NONCE_BYTES = _PROOF_BYTES = 32


def new_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


def receive_exactly(connection: socket.socket, nbytes: int, timeout: float) -> bytes:
    deadline, data = time.monotonic() + timeout, b""
    while len(data) < nbytes:
        connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (more := connection.recv(nbytes - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data


def challenge(connection: socket.socket, secret: bytes, timeout: float, *, listener: bool) -> None:
    """Raises an `OSError` unless the other end knows the secret.

    Every message has a fixed length and nothing is parsed, so a stranger can make us neither
    allocate nor unpickle. Proofs name their side, so one cannot be reflected, and the listener
    proves nothing until the caller has.
    """
    mine = secrets.token_bytes(_NONCE_BYTES)
    connection.settimeout(timeout)
    connection.sendall(mine)
    theirs = receive_exactly(connection, _NONCE_BYTES, timeout)
    nonces = mine + theirs if listener else theirs + mine
    proofs = {side: hmac.digest(secret, bytes([side]) + nonces, "sha256") for side in (False, True)}
    if not listener:
        connection.sendall(proofs[False])
    if not hmac.compare_digest(
        receive_exactly(connection, _PROOF_BYTES, timeout), proofs[not listener]
    ):
        raise PermissionError("the other end does not know the job's secret")
    if listener:
        connection.sendall(proofs[True])
