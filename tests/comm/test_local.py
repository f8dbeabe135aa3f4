import os
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanmem.comm.local import Endpoint, Purpose, dial, socket_name
from spanmem.comm.secret import challenge, new_secret, receive_exactly
from spanmem.comm.sockets import SocketTransport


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


def test_strangers_are_dropped_and_ranks_still_join():
    secret = new_secret()
    first, second = (Endpoint(rank, 2, secret, 0.5) for rank in range(2))
    with dial(socket_name(secret, 0), 0) as silent, dial(socket_name(secret, 0), 0) as noisy:
        noisy.sendall(os.urandom(64))
        with second.connect(0, Purpose.CONTROL) as line, first.connect_all()[1] as other_end:
            line.sendall(b"hello")
            assert other_end.recv(5) == b"hello"
        for stranger in (silent, noisy):
            receive_exactly(stranger, 32, 30)
            assert stranger.recv(1) == b""
    first.close()
    second.close()
    with pytest.raises(ConnectionRefusedError):
        dial(socket_name(secret, 0), 0)


def listening(connection, timeout=30):
    transport, news = SocketTransport({7: connection}, timeout), queue.SimpleQueue()
    transport.start(lambda *message: news.put(message), lambda *loss: news.put(loss))
    return transport, news


def test_messages_of_any_size_arrive_in_order_and_before_the_loss():
    (sender, _), (receiver, news) = map(listening, socket.socketpair())
    messages = [os.urandom(size) for size in (1, 5_000_000, 8, 300_000, 7)]
    for message in messages:
        sender.send(7, message)
    sender.close()
    assert [news.get(timeout=30) for _ in range(6)] == [(7, m) for m in [*messages, "died"]]
    receiver.close()


def test_a_silent_peer_is_lost_even_with_its_socket_full():
    ours, frozen = socket.socketpair()
    transport, news = listening(ours, timeout=0.6)
    transport.send(7, bytes(10_000_000))
    assert news.get(timeout=30) == (7, "stopped answering (heartbeat_timeout is 0.6 s)")
    transport.close()
    frozen.close()
