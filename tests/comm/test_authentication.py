"""Who gets past a rank's listener."""

import contextlib
import os
import pickle
import queue
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import spanmem as sm
from spanmem.comm.transports import tcp, unix
from spanmem.comm.transports.authentication import challenge, new_secret, receive_exactly
from spanmem.comm.transports.endpoint import Endpoint, open_connection
from spanmem.comm.transports.multiplexer import SocketMultiplexer
from spanmem.comm.transports.protocol import MAX_MESSAGE_BYTES
from spanmem.config import Settings
from tests.engines import certificates


def shake(first_secret, second_secret):
    def side(connection, secret, listener):
        with connection:
            challenge(connection, secret, 5, listener=listener)

    with ThreadPoolExecutor(2) as threads:
        ends = zip(socket.socketpair(), (first_secret, second_secret), (True, False), strict=True)
        return [future.exception() for future in [threads.submit(side, *end) for end in ends]]


def test_both_ends_must_know_the_secret():
    secret = new_secret()
    assert shake(secret, secret) == [None, None]
    assert [type(error) for error in shake(secret, new_secret())] == [
        PermissionError,
        ConnectionError,
    ]


def test_a_caller_refuses_its_own_proof_sent_back():
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor(1) as threads:
        caller = threads.submit(challenge, ours, new_secret(), 5, listener=False)
        for _ in ("nonce", "proof"):
            theirs.sendall(receive_exactly(theirs, 32, 5))
        assert isinstance(caller.exception(), PermissionError)


def tls_settings(folder):
    files = certificates(folder)
    return {"tls_ca_file": files.ca, "tls_cert": files.cert, "tls_key": files.key}


def is_dropped(connection):
    connection.settimeout(60)
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


@pytest.mark.parametrize("kind", ["unix", "tcp"])
def test_a_crowd_of_silent_strangers_cannot_keep_a_rank_out(kind):
    secret = new_secret()
    name = unix.socket_name(secret)
    listener = unix.listen(name) if kind == "unix" else tcp.listen("127.0.0.1")
    address = name if kind == "unix" else listener.getsockname()
    dial = unix.dial if kind == "unix" else socket.create_connection
    with contextlib.ExitStack() as stack:
        endpoint = stack.enter_context(contextlib.closing(Endpoint(listener, 2, secret, 30)))
        crowd = [stack.enter_context(dial(address)) for _ in range(200)]
        with (
            open_connection(address, secret, None, 30, rank=1) as connection,
            endpoint.accept(1, 0, 30) as other_end,
        ):
            connection.sendall(b"hello")
            assert other_end.recv(5) == b"hello"
        assert is_dropped(crowd[0])
    with pytest.raises(ConnectionRefusedError):
        dial(address)


def test_tls_wants_the_authoritys_certificate_and_the_secret(tmp_path):
    ours, theirs = (tcp.Tls.of(Settings.resolve(**tls_settings(tmp_path / n))) for n in "ab")
    secret, listener = new_secret(), tcp.listen("127.0.0.1")
    address = listener.getsockname()
    with contextlib.closing(Endpoint(listener, 2, secret, 30, ours)):
        theirs.calling.verify_mode = ssl.CERT_NONE
        for key, tls in [(secret, theirs), (new_secret(), ours)]:
            with pytest.raises(OSError):
                open_connection(address, key, tls, 30, rank=1)
        with open_connection(address, secret, ours, 30, rank=1) as connection:
            assert connection.version() == "TLSv1.3"


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("transport", ["tcp", "tls"])
def test_strangers_bytes_are_dropped_and_the_job_goes_on(transport, tmp_path):
    def listening(ctx):
        found = psutil.Process().net_connections()
        return [tuple(each.laddr) for each in found if each.status == "LISTEN"]

    settings = tls_settings(tmp_path) if transport == "tls" else {}
    with sm.Session(ranks=2, device="cpu", transport="tcp", lanes="none", **settings) as session:
        planted = pickle.dumps(Planted(tmp_path / "unpickled"))
        noises = [os.urandom(5000), b"\xff" * 64, (struct.pack("<Q", len(planted)) + planted) * 2]
        for (address,) in session.run(listening):
            assert address[0] == "127.0.0.1"
            for noise in [b"GET / HTTP/1.1\r\n" * 5, *noises]:
                with socket.create_connection(address) as stranger:
                    stranger.sendall(noise)
                    with contextlib.suppress(OSError):
                        stranger.shutdown(socket.SHUT_WR)
                    assert is_dropped(stranger)
        found = session.run(lambda ctx: (sum(map(len, sm.all_gather(bytes(10**6)))), ctx.stats()))
    assert [(size, stats.transport) for size, stats in found] == [(2 * 10**6, transport)] * 2
    assert not (tmp_path / "unpickled").exists()


def test_a_job_on_one_host_listens_on_no_network(pair):
    assert pair.run(lambda ctx: psutil.Process().net_connections()) == [[], []]


def test_a_peer_that_states_too_long_a_message_is_lost_before_anything_is_allocated():
    (ours, theirs), events = socket.socketpair(), queue.SimpleQueue()
    with (
        theirs,
        contextlib.closing(SocketMultiplexer({7: ours}, 30, MAX_MESSAGE_BYTES)) as multiplexer,
    ):
        multiplexer.start(lambda *message: events.put(message), lambda *loss: events.put(loss))
        theirs.sendall(struct.pack("<Q", 1 << 60))
        assert events.get(timeout=30) == (7, "sent a control message of more than 64 MiB")


def test_too_long_a_message_of_ours_is_an_error_that_states_the_limit(pair):
    with pytest.raises(ValueError, match="a control message may have 64 MiB"):
        pair.run(lambda ctx: ctx.rank or sm.send(1, to=1, tag="t" * (65 << 20)))


def test_bad_tls_files_fail_before_any_process_starts(tmp_path):
    (tmp_path / "junk").write_text("junk")
    with pytest.raises(ValueError, match="needs both tls_ca_file and tls_cert"):
        sm.run(print, device="cpu", tls_cert=tmp_path / "junk")
    with pytest.raises(ValueError, match=r"cannot load the TLS files .*junk"):
        sm.run(print, device="cpu", tls_ca_file=tmp_path / "junk", tls_cert=tmp_path / "junk")
