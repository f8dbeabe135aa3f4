"""The `TransferChannel` that sends a transfer's notes as control messages."""

import queue
from typing import Any

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.transports.protocol import aborted_by

_ABORTED = object()


class ControlTransferChannel:
    """One end of a transfer. The `TransferManager` passes it the other end's messages."""

    def __init__(self, comm: Communicator, peer: int, number: int, *, is_sender: bool) -> None:
        self.peer = peer
        self.number = number
        self.is_sender = is_sender
        self.aborted = False
        self._comm = comm
        self._notes: queue.SimpleQueue[object] = queue.SimpleQueue()

    def send(self, note: object) -> None:
        self._comm.post(self.peer, "note", self.number, not self.is_sender, note)

    def receive(self) -> Any:
        note = self._notes.get()
        if note is _ABORTED:
            raise aborted_by(self.peer)
        return note

    def abort(self) -> None:
        """Tell the other end that this one has given up."""
        self._comm.post(self.peer, "abort", self.number, not self.is_sender)

    def on_note(self, note: object) -> None:
        self._notes.put(note)

    def on_abort(self) -> None:
        """Wake whatever waits on this end, since the other has given up or gone."""
        self.aborted = True
        self._notes.put(_ABORTED)
        self._comm.notify()
