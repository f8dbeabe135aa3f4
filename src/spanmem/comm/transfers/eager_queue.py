"""Keeps the small values that have reached a rank as control messages, until its code asks."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any

from spanmem.comm.control.communicator import Communicator

MessageSlot = list[Any]
"""Stands for one message of a stream. It is empty until the message has come, and then holds it."""

_EpochKey = tuple[int, Hashable]

_MAX_MESSAGE_BYTES = 4 << 10
_THROTTLED_MESSAGE_BYTES = 256  # less than it takes to keep track of a buffer
_MAX_UNREAD_BYTES = 4 << 20  # from all ranks together


class EagerQueue:
    """Matches values that were sent without asking to the calls that want them.

    - A *box* takes one value from each rank, for a round of a collective call.
    - A *stream* takes one rank's messages in order, for `send` and `AllGather`.

    Both are found by a key, within an epoch. Read a box or a slot under `Communicator.changed`.
    Ranks are those of the job.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._boxes: dict[_EpochKey, dict[int, Any]] = {}
        self._discard_at_count: dict[_EpochKey, int] = {}

        # A stream has either messages that await a claim, or claims that await a message.
        self._unclaimed: dict[_EpochKey, deque[MessageSlot]] = {}
        self._unfilled: dict[_EpochKey, deque[MessageSlot]] = {}
        self._sinks: dict[_EpochKey, Callable[[Any], bool]] = {}

        # Messages lie outside the memory budget, so only so many bytes of them may be unread.
        self._max_unread_per_rank = max(_MAX_UNREAD_BYTES // comm.size, 2 * _MAX_MESSAGE_BYTES)
        self._unread_by_receiver = Counter[int]()
        self._unacknowledged_by_sender = Counter[int]()

        comm.handle("box", self._on_box_value)
        comm.handle("message", self._on_message)
        comm.handle("read", self._on_acknowledgement)
        comm.on_epoch.append(self._on_epoch)

    # Boxes

    def put(self, rank: int, key: Hashable, value: object) -> None:
        """Put this rank's value into a box of ``rank``'s."""
        self._comm.post(rank, "box", self._comm.epoch, key, value)

    def box(self, key: Hashable) -> dict[int, Any]:
        """Return a box, which fills with values by their senders' ranks until `discard`."""
        with self._comm.changed:
            return self._boxes.setdefault((self._comm.epoch, key), {})

    def discard(self, key: Hashable) -> None:
        with self._comm.changed:
            self._boxes.pop((self._comm.epoch, key), None)

    def discard_when_full(self, key: Hashable, count: int) -> None:
        """Discard a box that nobody will read, once ``count`` values have come."""
        with self._comm.changed:
            box_key = self._comm.epoch, key
            self._discard_at_count[box_key] = count
            self._discard_if_full(box_key)

    def is_ahead(self, rank: int) -> bool:
        """Return whether a rank has put a value into a box that this one has yet to put into."""
        return any(rank in box and self._comm.rank not in box for box in self._boxes.values())

    def _discard_if_full(self, box_key: _EpochKey) -> None:
        if self._discard_at_count.get(box_key) == len(self._boxes.get(box_key, ())):
            del self._discard_at_count[box_key], self._boxes[box_key]

    def _on_box_value(self, peer: int, epoch: int, key: Hashable, value: object) -> None:
        with self._comm.changed:
            if epoch >= self._comm.epoch:
                self._boxes.setdefault((epoch, key), {})[peer] = value
                self._discard_if_full((epoch, key))
                self._comm.changed.notify_all()

    # Streams

    def max_message_bytes(self, rank: int) -> int:
        """Return how large the next message to a rank may be, which is less if many are unread."""
        is_throttled = self._unread_by_receiver[rank] >= self._max_unread_per_rank
        return _THROTTLED_MESSAGE_BYTES if is_throttled else _MAX_MESSAGE_BYTES

    def send(self, rank: int, key: Hashable, message: object, nbytes: int = 0) -> None:
        """Append to a stream of ``rank``'s, whose reader must `acknowledge` the ``nbytes``."""
        with self._comm.changed:
            self._unread_by_receiver[rank] += nbytes
        self._comm.post(rank, "message", self._comm.epoch, key, message)

    def acknowledge(self, source: int, nbytes: int) -> None:
        """Note that a message has been read or thrown away. Its sender is told now and then."""
        with self._comm.changed:
            self._unacknowledged_by_sender[source] += nbytes
            if self._unacknowledged_by_sender[source] >= self._max_unread_per_rank // 2:
                total = self._unacknowledged_by_sender.pop(source)
                self._comm.post(source, "read", self._comm.epoch, total)

    def claim(self, source: int, key: Hashable) -> MessageSlot:
        """Return the slot of the first message in a stream that nobody has claimed."""
        stream = self._comm.epoch, (source, key)
        with self._comm.changed:
            return _match_or_enqueue(stream, self._unclaimed, self._unfilled)

    def unclaim(self, source: int, key: Hashable, slot: MessageSlot) -> None:
        """Undo a claim, and leave its message for the next."""
        stream = self._comm.epoch, (source, key)
        with self._comm.changed:
            other_claims = [other for other in self._unfilled.pop(stream, ()) if other is not slot]
            if slot and other_claims:
                next_claim = other_claims.pop(0)
                next_claim.append(slot.pop())
                self._comm.changed.notify_all()
            elif slot:
                self._unclaimed.setdefault(stream, deque()).appendleft([slot.pop()])
            if other_claims:
                self._unfilled[stream] = deque(other_claims)

    def divert(self, source: int, key: Hashable, sink: Callable[[Any], bool]) -> None:
        """Give a stream's unclaimed messages to ``sink``, now and later, until it returns True."""
        stream = self._comm.epoch, (source, key)
        with self._comm.changed:
            for slot in self._unclaimed.pop(stream, ()):
                if sink(slot[0]):
                    return
            self._sinks[stream] = sink

    def _on_message(self, peer: int, epoch: int, key: Hashable, message: object) -> None:
        stream = epoch, (peer, key)
        with self._comm.changed:
            if sink := self._sinks.get(stream):
                if sink(message):
                    del self._sinks[stream]
            elif epoch >= self._comm.epoch:
                slot = _match_or_enqueue(stream, self._unfilled, self._unclaimed)
                slot.append(message)
                self._comm.changed.notify_all()

    def _on_acknowledgement(self, peer: int, epoch: int, nbytes: int) -> None:
        with self._comm.changed:
            if epoch == self._comm.epoch:
                self._unread_by_receiver[peer] -= nbytes

    def _on_epoch(self, epoch: int) -> None:
        self._unread_by_receiver.clear()
        self._unacknowledged_by_sender.clear()
        tables = self._boxes, self._discard_at_count, self._unclaimed, self._unfilled, self._sinks
        for table in tables:
            for its_epoch, key in list(table):
                if its_epoch < epoch:
                    del table[its_epoch, key]


def _match_or_enqueue(
    stream: _EpochKey,
    waiting: dict[_EpochKey, deque[MessageSlot]],
    own_side: dict[_EpochKey, deque[MessageSlot]],
) -> MessageSlot:
    """Take the first slot that the other side left ``waiting``, or else leave a new one for it."""
    if stream not in waiting:
        slot: MessageSlot = []
        own_side.setdefault(stream, deque()).append(slot)
        return slot
    slot = waiting[stream].popleft()
    if not waiting[stream]:
        del waiting[stream]
    return slot
