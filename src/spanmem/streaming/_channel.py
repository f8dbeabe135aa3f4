"""A queue between the actors of one rank."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, Self, TypeVar

from spanmem.config import whole_number
from spanmem.errors import SpanmemError
from spanmem.memory.reservation import refuse_pickling
from spanmem.streaming._message import stow, unstow
from spanmem.streaming._scheduler import current, park, wake

_Value = TypeVar("_Value")


class EndOfChannel(SpanmemError):
    """Every sender has closed, and all that they sent has been received."""


class ChannelClosed(SpanmemError):
    """Every receiver has closed. An actor that lets this pass has ended in good order."""


class ChannelQueue:
    def __init__(self, capacity: int | None, name: str) -> None:
        self.capacity, self.name = capacity, name
        self.messages, self.metadata = deque[Any](), deque[Any]()
        self.senders = self.receivers = 0
        self.waiters: list[asyncio.Future[None]] = []
        self._watchers: list[list[asyncio.Future[None]]] = []

    def has_room(self) -> bool:
        return self.capacity is None or len(self.messages) < self.capacity

    def changed(self) -> None:
        for waiters in (self.waiters, *self._watchers):
            wake(waiters)

    @contextmanager
    def watched(self, waiters: list[asyncio.Future[None]]) -> Iterator[None]:
        """For an actor that waits on several things at once."""
        self._watchers.append(waiters)
        try:
            yield
        finally:
            self._watchers = [other for other in self._watchers if other is not waiters]

    def clear(self) -> None:
        self.messages.clear()
        self.metadata.clear()


class ChannelEnd:
    """Each actor that is given an end gets one of its own, which closes when it returns."""

    def __init__(self, _queue: ChannelQueue) -> None:
        self._queue, self._closed = _queue, False
        self._count(+1)

    def close(self) -> None:
        """Never waits.

        Once all senders have closed, receivers get what is left and then `EndOfChannel`; once all
        receivers have, what is left is dropped.
        """
        if not self._closed:
            self._closed = True
            self._count(-1)
            self._queue.changed()

    @abstractmethod
    def _count(self, change: int) -> None: ...

    def _open_queue(self) -> ChannelQueue:
        if self._closed:
            raise ValueError(
                f"this end of {self._queue.name} is closed; an end that was passed to "
                "Network.add belongs to that actor, which gets it as an argument"
            )
        return self._queue

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, ChannelClosed):  # a failure is no end of the data
            self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


class Sender(ChannelEnd, Generic[_Value]):
    """The channel ends when all its senders have closed."""

    async def send(self, value: _Value) -> None:
        """Waits while the channel is full. Raises `ChannelClosed` if nobody will receive.

        A table is passed on with no copy. Arrays are copied, large ones so that they can spill.
        """
        await self._room()
        self._put(stow(current().ctx, value))

    def send_metadata(self, value: object) -> None:
        """Never waits. For what the receiver needs before the messages, such as a schema."""
        if (queue := self._open_queue()).receivers:
            queue.metadata.append(value)
            queue.changed()

    def _count(self, change: int) -> None:
        self._queue.senders += change

    async def _room(self) -> None:
        await asyncio.sleep(0)  # so that an actor that never has to wait can still be cancelled
        while (queue := self._open_queue()).receivers:
            if queue.has_room():
                return
            await park(queue.waiters, f"waits to send on {queue.name}")
        raise ChannelClosed(f"nobody receives from {queue.name} any more")

    def _put(self, message: Any) -> None:
        if self._queue.receivers:
            self._queue.messages.append(message)
            self._queue.changed()


class Receiver(ChannelEnd, Generic[_Value]):
    """``async for`` takes each message until the channel ends. Each goes to one receiver."""

    async def receive(self) -> _Value:
        """Waits for the next message. Raises `EndOfChannel` after the last."""
        await self._arrival(self._queue.messages, "to receive")
        value: _Value = unstow(current().ctx, self._queue.messages[0])
        self._take()
        return value

    async def receive_metadata(self) -> Any:
        """The next value of `Sender.send_metadata`. Raises `EndOfChannel` if none can come."""
        await self._arrival(self._queue.metadata, "for metadata")
        return self._queue.metadata.popleft()

    def put_back(self, value: _Value) -> None:
        """Internal: make a value that was received the next message again, whatever the room."""
        self._queue.messages.appendleft(value)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Value:
        try:
            return await self.receive()
        except EndOfChannel:
            raise StopAsyncIteration from None

    def _count(self, change: int) -> None:
        self._queue.receivers += change
        if not self._queue.receivers:
            self._queue.clear()

    async def _arrival(self, lane: deque[Any], what: str, *, or_metadata: bool = False) -> None:
        while (queue := self._open_queue()) and not (lane or (or_metadata and queue.metadata)):
            if not queue.senders:
                raise EndOfChannel(f"{queue.name} has ended")
            await park(queue.waiters, f"waits {what} from {queue.name}")

    def _take(self) -> Any:
        self._queue.changed()
        return self._queue.messages.popleft()


def channel(capacity: int | None = 1, name: str | None = None) -> tuple[Sender[Any], Receiver[Any]]:
    """The two ends of a queue of at most ``capacity`` messages, or with None of any number.

    ``name`` is for errors. A channel joins actors of one network on one rank.
    """
    capacity = None if capacity is None else whole_number("capacity", capacity, 1)
    queue = ChannelQueue(capacity, "a channel" if name is None else f"channel {name!r}")
    return Sender(queue), Receiver(queue)
