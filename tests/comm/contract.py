"""What every `Transport` promises, as clauses that two processes play together.

As a program: ``KIND FOLDER`` on each of two ranks, under mpiexec for MPI. Each prints the clauses
that it has passed. FOLDER is where they leave each other notes.
"""

import asyncio
import contextlib
import itertools
import json
import os
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from spanmem.comm import hosts
from spanmem.comm.transports.protocol import MAX_MESSAGE_BYTES
from spanmem.comm.transports.sockets import SocketTransport
from spanmem.comm.transports.tcp import Tls
from spanmem.config import Settings
from tests.watch import until

CLAUSES = []


class Channel:
    """A `TransferChannel` whose notes are control messages that start with a zero byte."""

    def __init__(self, end, number):
        self.end, self.peer, self.number, self.aborted = end, end.peer, number, False
        self.notes = queue.SimpleQueue()

    def send(self, note):
        self.end.transport.send(self.peer, b"\0" + json.dumps([self.number, note]).encode())

    def receive(self):
        if (note := self.notes.get(timeout=60)) == "abort":
            raise ConnectionError
        return note


class End:
    """One rank's transport, with what has come on it."""

    def __init__(self, transport, rank, files):
        self.transport, self.rank, self.peer, self.files = transport, rank, 1 - rank, files
        self.events, self.channels = (
            queue.SimpleQueue(),
            [Channel(self, number) for number in range(4)],
        )
        transport.connect(files.swap(transport.contact))
        transport.start(self.on_message, self.on_loss)

    def on_message(self, peer, message):
        if message[0]:
            self.events.put((peer, message))
        else:
            number, note = json.loads(message[1:])
            self.channels[number].aborted |= note == "abort"
            self.channels[number].notes.put(note)

    def on_loss(self, peer, reason):
        self.events.put((peer, reason))
        for channel in self.channels:
            channel.aborted = True
            channel.notes.put("abort")

    def next(self):
        peer, event = self.events.get(timeout=60)
        assert peer == self.peer
        return event

    def pieces(self, array):
        step = self.transport.max_piece_bytes
        return (memoryview(array)[at : at + step] for at in range(0, len(array), step))


class FileExchange:
    def __init__(self, folder, rank):
        self.folder, self.rank, self.turns = Path(folder), rank, itertools.count()

    def swap(self, value=None):
        """Return both ranks' values, once both have called this."""
        turn = next(self.turns)
        paths = [self.folder / f"{turn}-{rank}" for rank in (0, 1)]
        draft = self.folder / f"draft-{self.rank}"
        draft.write_text(json.dumps(value))
        draft.rename(paths[self.rank])
        until(paths[1 - self.rank].exists, "the other rank")
        return [json.loads(path.read_text()) for path in paths]


def clause(timeout=60):
    return lambda function: CLAUSES.append((function, timeout))


def noise(seed, nbytes):
    return np.random.default_rng(seed).integers(1, 256, nbytes, np.uint8)


@clause()
def messages_arrive_whole_in_order_and_before_the_loss(end):
    sizes = [1, 5_000_000, 8, 300_000, *range(1, 300)]
    messages = [noise(seed, size).tobytes() for seed, size in enumerate(sizes)]
    if end.rank == 0:
        for message in messages:
            end.transport.send(1, message)
    else:
        assert [end.next() for _ in range(len(messages) + 1)] == [*messages, "died"]
        end.transport.send(0, b"dropped, with no error")
        assert end.events.empty()


@clause()
def threads_may_send_at_once(end):
    def send(thread):
        for count in range(200):
            end.transport.send(end.peer, bytes([thread, count]) * (1 + 9000 * (count % 50 == 0)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(send, range(1, 5)))
    found = [end.next() for _ in range(800)]
    for thread in range(1, 5):
        assert [message[1] for message in found if message[0] == thread] == list(range(200))


@clause()
def payloads_cross_in_both_directions_at_once(end):
    def play(number):
        for size in (0, 1, 9_000_001, 65_536):
            sent, channel = noise(number, size), end.channels[number]
            if number % 2 == end.rank:
                end.transport.write(channel, end.pieces(sent))
            else:
                end.transport.read(channel, end.pieces(found := np.zeros_like(sent)))
                assert np.array_equal(found, sent)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(play, range(4)))


@clause()
def a_piece_may_be_refilled_once_the_next_is_asked_for(end):
    cell, seen = np.zeros(3_000_000, np.uint8), []

    def pieces():
        for turn in range(8):
            cell[:] = 0 if end.rank else turn
            yield memoryview(cell)
            seen.append((cell.min(), cell.max()))

    (end.transport.read if end.rank else end.transport.write)(end.channels[0], pieces())
    assert seen == [(turn, turn) for turn in range(8)]


@clause()
def when_one_end_gives_up_the_other_does_and_later_transfers_work(end):
    def pieces(fails):
        for turn in range(6):
            if fails and turn == 2:
                raise OverflowError
            yield memoryview(np.ones(4_000_000, np.uint8))

    move = end.transport.read if end.rank else end.transport.write
    for quitter, channel in enumerate(end.channels[:2]):
        with pytest.raises(OverflowError if end.rank == quitter else ConnectionError):
            move(channel, pieces(end.rank == quitter))
        channel.send("abort")
    move(end.channels[2], end.pieces(data := noise(end.rank, 100_000)))
    assert np.array_equal(data, noise(0, 100_000))


@clause()
def too_long_a_message_loses_its_sender(end):
    if end.rank == 0:
        end.transport.send(1, b"x" * (MAX_MESSAGE_BYTES + 1))
        end.files.swap()
    else:
        assert end.next() == "sent a control message of more than 64 MiB"
        end.files.swap()


@clause(timeout=3)
def a_frozen_peer_is_lost_and_ends_what_waits_on_it(end):
    _, pid = end.files.swap(os.getpid())
    if end.rank == 1:
        os.kill(pid, signal.SIGSTOP)
        return
    try:
        until(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text(), "it to freeze")
        end.transport.send(1, b"x" * 20_000_000)
        with pytest.raises(ConnectionError):
            end.transport.read(end.channels[0], end.pieces(np.empty(20_000_000, np.uint8)))
        assert end.next() == "stopped answering (heartbeat_timeout is 3 s)"
        end.transport.close()
    finally:
        os.kill(pid, signal.SIGCONT)


def make(kind, rank, secret, settings):
    if kind == "mpi":
        from spanmem.launch.rendezvous.mpi import MpiRendezvous

        rendezvous = MpiRendezvous(rank, 2, settings)
        return rendezvous.transports["mpi"](rendezvous, settings, "")
    if "://" in kind:
        from spanmem.comm.transports.dask import DaskTransport

        address = kind + (hosts.addresses()[0] if kind == "ucx://" else "127.0.0.1")
        return DaskTransport(rank, secret, settings, address, loop)
    address = None if kind == "unix" else "127.0.0.1"
    return SocketTransport(rank, 2, secret, settings, address, Tls.of(settings))


if __name__ == "__main__":
    kind, folder = sys.argv[1:]
    rank = int(os.environ["PMI_RANK"])
    files, loop = FileExchange(folder, rank), asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    for function, timeout in CLAUSES:
        settings = Settings.resolve(heartbeat_timeout=timeout)
        secret = files.swap(os.urandom(16).hex())[0].encode()
        with contextlib.closing(make(kind, rank, secret, settings)) as transport:
            function(End(transport, rank, files))
        sys.stdout.write(f"rank {rank} passed {function.__name__}\n")
        sys.stdout.flush()
    files.swap()
    os._exit(0)  # MPI would wait for the transfers that were given up
