"""Actors on asyncio, joined by bounded channels whose messages can spill.

docs/streaming.md is the manual. The names in ``__all__`` are public, and the modules are not.

Start reading at ``_network.py``, which runs the actors, and ``_channel.py``, which joins them.
``_scheduler.py`` has the event loop and finds deadlocks, ``_message.py`` makes values spillable,
``_reservations.py`` queues requests for memory, and ``_actors.py`` has ready-made actors.
"""

from spanmem.streaming._actors import fan_out, map_in_order, restore_order
from spanmem.streaming._channel import ChannelClosed, EndOfChannel, Receiver, Sender, channel
from spanmem.streaming._network import Network
from spanmem.streaming._reservations import reserve
from spanmem.streaming._scheduler import Deadlock, compute

__all__ = [
    "ChannelClosed",
    "Deadlock",
    "EndOfChannel",
    "Network",
    "Receiver",
    "Sender",
    "channel",
    "compute",
    "fan_out",
    "map_in_order",
    "reserve",
    "restore_order",
]
