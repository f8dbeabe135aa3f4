"""Channels: bounded queues between the actors of one rank."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, NoReturn, Self, TypeVar

from spanmem.config import whole_number
from spanmem.errors import SpanmemError
from spanmem.memory.reservation import refuse_pickling
from spanmem.streaming._message import from_message, to_message
from spanmem.streaming._scheduler import Waiters, current_scheduler, park, wake

_Value = TypeVar("_Value")


class EndOfChannel(SpanmemError):
    """Every sender has closed, and all that they sent has been received."""


class ChannelClosed(SpanmemError):
    """Every receiver has closed. An actor that lets this pass has ended in good order."""


class ChannelQueue:
    """The state that all ends of a channel share. Only the event loop's thread may use it."""

    def __init__(self, capacity: int | None, name: str) -> None:
        self.capacity = capacity
        self.name = name
        """What errors call the channel."""
        self.messages = deque[Any]()
        self.metadata = deque[Any]()
        """Metadata has a queue of its own, with no limit, so it may overtake messages."""
        self.senders = 0
        """The number of open `Sender`s."""
        self.receivers = 0
        """The number of open `Receiver`s."""
        self.waiters: Waiters = []
        self._watchers: list[Waiters] = []

    def has_room(self) -> bool:
        return self.capacity is None or len(self.messages) < self.capacity

    def put(self, message: Any) -> None:
        """Append a message whatever the room, or drop it if nobody will receive it."""
        if self.receivers:
            self.messages.append(message)
            self.notify()

    def take(self) -> Any:
        """Remove and return the first message, which must be there."""
        self.notify()
        return self.messages.popleft()

    def notify(self) -> None:
        """Wake every task that waits for a change of this queue."""
        for waiters in (self.waiters, *self._watchers):
            wake(waiters)

    @contextmanager
    def watched(self, waiters: Waiters) -> Iterator[None]:
        """Wake ``waiters`` too at each change, so that one task can wait on several queues."""
        self._watchers.append(waiters)
        try:
            yield
        finally:
            self._watchers = [other for other in self._watchers if other is not waiters]

    def clear(self) -> None:
        self.messages.clear()
        self.metadata.clear()


class ChannelEnd:
    """An end of a channel. Each actor gets a copy of its own, which closes when it returns."""

    def __init__(self, _queue: ChannelQueue) -> None:
        self.queue = _queue
        """Internal: the state that all ends of the channel share."""
        self._closed = False
        self._change_count(+1)

    def close(self) -> None:
        """Close this end, without waiting.

        Once all senders have closed, receivers get what is left and then `EndOfChannel`; once all
        receivers have, what is left is dropped.
        """
        if not self._closed:
            self._closed = True
            self._change_count(-1)
            self.queue.notify()

    def duplicate(self) -> Self:
        """Internal: return another end like this one, which is closed separately."""
        self._check_open()
        return type(self)(self.queue)

    @abstractmethod
    def _change_count(self, change: int) -> None:
        """Change the queue's count of the open ends of this kind."""

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(
                f"this end of {self.queue.name} is closed; an end that was passed to "
                "Network.add belongs to that actor, which gets it as an argument"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # After a failure the end stays open, or receivers would take their part for the whole.
        if error is None or isinstance(error, ChannelClosed):
            self.close()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


class Sender(ChannelEnd, Generic[_Value]):
    """The sending end of a channel. The channel ends when all its senders have closed."""

    async def send(self, value: _Value) -> None:
        """Send a value once the channel has room. If nobody receives, raise `ChannelClosed`.

        A table is passed on with no copy. Arrays are copied, large ones so that they can spill.
        """
        await self._wait_for_room()
        self.queue.put(to_message(current_scheduler().ctx, value))

    def send_metadata(self, value: object) -> None:
        """Send what the receiver needs before the messages, such as a schema. This never waits."""
        self._check_open()
        if self.queue.receivers:
            self.queue.metadata.append(value)
            self.queue.notify()

    def _change_count(self, change: int) -> None:
        self.queue.senders += change

    async def _wait_for_room(self) -> None:
        queue = self.queue
        await asyncio.sleep(0)  # so that an actor that never has to wait can still be cancelled
        while True:
            self._check_open()
            if not queue.receivers:
                raise ChannelClosed(f"nobody receives from {queue.name} any more")
            if queue.has_room():
                return
            await park(queue.waiters, f"waits to send on {queue.name}")


class Receiver(ChannelEnd, Generic[_Value]):
    """The receiving end of a channel. Each message goes to one receiver.

    ``async for`` takes each message until the channel ends.
    """

    async def receive(self) -> _Value:
        """Wait for the next message. After the last, raise `EndOfChannel`."""
        await self._wait_until_any("to receive", self.queue.messages)
        # The message stays in the queue if there is no memory to restore it.
        value: _Value = from_message(current_scheduler().ctx, self.queue.messages[0])
        self.queue.take()
        return value

    async def receive_metadata(self) -> Any:
        """Wait for the next `Sender.send_metadata`. If none can come, raise `EndOfChannel`."""
        await self._wait_until_any("for metadata", self.queue.metadata)
        return self.queue.metadata.popleft()

    async def wait_for_message_or_metadata(self) -> None:
        """Internal: wait until either has come. If neither can, raise `EndOfChannel`."""
        await self._wait_until_any("to receive", self.queue.messages, self.queue.metadata)

    def put_back(self, value: _Value) -> None:
        """Internal: make a value that was received the next message again, whatever the room."""
        self.queue.messages.appendleft(value)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Value:
        try:
            return await self.receive()
        except EndOfChannel:
            raise StopAsyncIteration from None

    def _change_count(self, change: int) -> None:
        self.queue.receivers += change
        if not self.queue.receivers:
            self.queue.clear()

    async def _wait_until_any(self, purpose: str, *deques: deque[Any]) -> None:
        """Wait until one of the queue's deques has an item."""
        queue = self.queue
        while True:
            self._check_open()
            if any(deques):
                return
            if not queue.senders:
                raise EndOfChannel(f"{queue.name} has ended")
            await park(queue.waiters, f"waits {purpose} from {queue.name}")


def channel(capacity: int | None = 1, name: str | None = None) -> tuple[Sender[Any], Receiver[Any]]:
    """Return the two ends of a queue of at most ``capacity`` messages, or with None of any number.

    ``name`` is for errors. A channel joins actors of one network on one rank.
    """
    capacity = None if capacity is None else whole_number("capacity", capacity, 1)
    queue = ChannelQueue(capacity, "a channel" if name is None else f"channel {name!r}")
    return Sender(queue), Receiver(queue)
