"""The notes of one transfer, as control messages."""

import queue
from typing import Any

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes.protocol import ended_by

_OVER = object()


class ControlTransferChannel:
    """A `Conversation`. The sender's number for the transfer names it at both ends."""

    def __init__(self, comm: Communicator, peer: int, number: int, sending: bool) -> None:
        self.peer, self.number, self.sending = peer, number, sending
        self.key, self.over = (peer, number, sending), False
        self.notes: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._comm = comm

    def say(self, note: object) -> None:
        self._comm.post(self.peer, "note", self.number, not self.sending, note)

    def end(self) -> None:
        self._comm.post(self.peer, "over", self.number, not self.sending)

    def hear(self) -> Any:
        if (note := self.notes.get()) is _OVER:
            raise ended_by(self.peer)
        return note

    def break_off(self) -> None:
        """For when the other end has given up or gone."""
        self.over = True
        self.notes.put(_OVER)
        self._comm.notify()
