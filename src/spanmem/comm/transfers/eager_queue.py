"""Small values that wait at a rank until its code asks for them."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any

from spanmem.comm.control.communicator import Communicator

Slot = list[Any]
"""Empty until its letter has come."""

_MOST_LETTER_BYTES = 4 << 10
_LEAST_LETTER_BYTES = 256  # less than it takes to keep track of a buffer
_UNREAD_BYTES = 4 << 20


class EagerQueue:
    """A *box* takes one value from each rank. A *queue* takes one rank's letters in order.

    Both are found by a key, within an epoch. Reading them needs the communicator's lock.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._boxes: dict[tuple[int, Hashable], dict[int, Any]] = {}
        self._unclaimed: dict[tuple[int, Hashable], deque[Slot]] = {}
        self._unfilled: dict[tuple[int, Hashable], deque[Slot]] = {}
        self._sinks: dict[tuple[int, Hashable], Callable[[Any], bool]] = {}
        self._unwanted: dict[tuple[int, Hashable], int] = {}
        self._allowance = max(_UNREAD_BYTES // comm.size, 2 * _MOST_LETTER_BYTES)
        self._unread, self._unconfirmed = Counter[int](), Counter[int]()
        comm.handle("read", self._on_read)
        comm.handle("box", self._on_box)
        comm.handle("letter", self._on_letter)
        comm.on_epoch.append(self._on_epoch)

    def put(self, rank: int, key: Hashable, value: object) -> None:
        self._comm.post(rank, "box", self._comm.epoch, key, value)

    def box(self, key: Hashable) -> dict[int, Any]:
        """It fills as values come, by their senders' ranks, until `discard`."""
        with self._comm.changed:
            return self._boxes.setdefault((self._comm.epoch, key), {})

    def discard(self, key: Hashable) -> None:
        with self._comm.changed:
            self._boxes.pop((self._comm.epoch, key), None)

    def discard_when_full(self, key: Hashable, count: int) -> None:
        with self._comm.changed:
            self._unwanted[place := (self._comm.epoch, key)] = count
            self._sweep(place)

    def is_ahead(self, rank: int) -> bool:
        """Whether a rank has put a value in a box that this one has not."""
        return any(rank in box and self._comm.rank not in box for box in self._boxes.values())

    def room_at(self, rank: int) -> int:
        """For the next letter. Letters lie outside the budget, so only so many may be unread."""
        crowded = self._unread[rank] >= self._allowance
        return _LEAST_LETTER_BYTES if crowded else _MOST_LETTER_BYTES

    def write(self, rank: int, key: Hashable, letter: object, nbytes: int = 0) -> None:
        with self._comm.changed:
            self._unread[rank] += nbytes
        self._comm.post(rank, "letter", self._comm.epoch, key, letter)

    def confirm(self, source: int, nbytes: int) -> None:
        """A letter has been read or thrown away."""
        with self._comm.changed:
            self._unconfirmed[source] += nbytes
            if self._unconfirmed[source] >= self._allowance // 2:
                self._comm.post(source, "read", self._comm.epoch, self._unconfirmed.pop(source))

    def divert(self, source: int, key: Hashable, sink: Callable[[Any], bool]) -> None:
        """Give a queue's unclaimed letters to ``sink``, now and later, until it says True."""
        place = self._comm.epoch, (source, key)
        with self._comm.changed:
            if not any(sink(slot[0]) for slot in self._unclaimed.pop(place, ())):
                self._sinks[place] = sink

    def claim(self, source: int, key: Hashable) -> Slot:
        """The slot of the first letter in a queue that nobody has claimed."""
        return self._meet((self._comm.epoch, (source, key)), self._unclaimed, self._unfilled)

    def withdraw(self, source: int, key: Hashable, slot: Slot) -> None:
        """Undo a claim, and leave its letter for the next."""
        place = self._comm.epoch, (source, key)
        with self._comm.changed:
            later = [other for other in self._unfilled.pop(place, ()) if other is not slot]
            if slot and later:
                later.pop(0).append(slot.pop())
                self._comm.changed.notify_all()
            elif slot:
                self._unclaimed.setdefault(place, deque()).appendleft([slot.pop()])
            if later:
                self._unfilled[place] = deque(later)

    def _meet(
        self,
        place: tuple[int, Hashable],
        theirs: dict[tuple[int, Hashable], deque[Slot]],
        ours: dict[tuple[int, Hashable], deque[Slot]],
    ) -> Slot:
        with self._comm.changed:
            if place not in theirs:
                ours.setdefault(place, deque()).append([])
                return ours[place][-1]
            slot = theirs[place].popleft()
            if not theirs[place]:
                del theirs[place]
            return slot

    def _sweep(self, place: tuple[int, Hashable]) -> None:
        if self._unwanted.get(place) == len(self._boxes.get(place, ())):
            del self._unwanted[place], self._boxes[place]

    def _on_box(self, peer: int, epoch: int, key: Hashable, value: object) -> None:
        with self._comm.changed:
            if epoch >= self._comm.epoch:
                self._boxes.setdefault((epoch, key), {})[peer] = value
                self._sweep((epoch, key))
                self._comm.changed.notify_all()

    def _on_letter(self, peer: int, epoch: int, key: Hashable, letter: object) -> None:
        with self._comm.changed:
            if sink := self._sinks.get((epoch, (peer, key))):
                if sink(letter):
                    del self._sinks[epoch, (peer, key)]
            elif epoch >= self._comm.epoch:
                self._meet((epoch, (peer, key)), self._unfilled, self._unclaimed).append(letter)
                self._comm.changed.notify_all()

    def _on_read(self, peer: int, epoch: int, nbytes: int) -> None:
        with self._comm.changed:
            if epoch == self._comm.epoch:
                self._unread[peer] -= nbytes

    def _on_epoch(self, epoch: int) -> None:
        self._unread.clear()
        self._unconfirmed.clear()
        for store in (self._boxes, self._unclaimed, self._unfilled, self._sinks, self._unwanted):
            for place in [place for place in store if place[0] < epoch]:
                del store[place]
