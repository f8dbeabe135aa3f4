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
    """Read ``nbytes`` within ``timeout`` seconds in all, or raise an `OSError`."""
    deadline = time.monotonic() + timeout
    data = b""
    while len(data) < nbytes:
        connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        more = connection.recv(nbytes - len(data))
        if not more:
            raise ConnectionError("the connection was closed")
        data += more
    return data


def challenge(connection: socket.socket, secret: bytes, timeout: float, *, listener: bool) -> None:
    """Prove that this end knows the secret, and raise an `OSError` unless the other end does.

    Every message has a fixed length and nothing is parsed, so a stranger can make us neither
    allocate nor unpickle. Proofs name their side, so one cannot be reflected, and the listener
    proves nothing until the caller has.
    """
    own_nonce = secrets.token_bytes(_NONCE_BYTES)
    connection.settimeout(timeout)
    connection.sendall(own_nonce)
    other_nonce = receive_exactly(connection, _NONCE_BYTES, timeout)
    nonces = own_nonce + other_nonce if listener else other_nonce + own_nonce

    own_proof = _proof(secret, nonces, of_listener=listener)
    if not listener:
        connection.sendall(own_proof)
    other_proof = receive_exactly(connection, _PROOF_BYTES, timeout)
    if not hmac.compare_digest(other_proof, _proof(secret, nonces, of_listener=not listener)):
        raise PermissionError("the other end does not know the job's secret")
    if listener:
        connection.sendall(own_proof)


def _proof(secret: bytes, nonces: bytes, *, of_listener: bool) -> bytes:
    return hmac.digest(secret, bytes([of_listener]) + nonces, "sha256")
