"""Reservations keep part of a budget free, for the caller or for another library."""

import importlib.util
import weakref
from contextvars import ContextVar
from typing import NoReturn, Self

from spanmem.config import parse_size, size_in_bytes
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.manager import MemoryManager
from spanmem.memory.pools.accounting import TierAccounting

_entered: ContextVar[tuple["weakref.ref[Reservation]", ...]] = ContextVar(
    "reservations", default=()
)


def refuse_pickling(holder: object) -> NoReturn:
    """Raise the error for pickling an object that holds a rank's memory."""
    raise TypeError(
        f"a {type(holder).__name__} holds its rank's memory and cannot leave it; keep it in "
        "ctx.state between calls, or return plain data such as table.to_arrow()"
    )


class Reservation:
    """Keeps ``nbytes`` of a budget free until it is closed.

    CuPy arrays that are allocated inside its ``with`` block use it up, rather than count twice.
    """

    def __init__(
        self, memory: MemoryManager, tier: Tier, nbytes: int, _tables: bool = False
    ) -> None:
        self._pool = memory.pools[tier]
        self._covers_tables = _tables
        self._charge: MemoryBlock | None = memory.charge(tier, nbytes)
        self.nbytes = nbytes

    def draw(self, pool: TierAccounting, nbytes: int, for_a_table: bool) -> int:
        """Internal: free up to ``nbytes`` for an allocation in ``pool``, and return how much."""
        charge = self._charge
        if not charge or pool is not self._pool or (for_a_table and not self._covers_tables):
            return 0
        return pool.discharge(charge, nbytes)

    def close(self) -> None:
        self._charge = None

    def __enter__(self) -> Self:
        _entered.set((weakref.ref(self), *_entered.get()))
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
        _entered.set(tuple(other for other in _entered.get() if other() not in (self, None)))

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)


def draw_on_reservations(pool: TierAccounting, nbytes: int, *, for_a_table: bool = False) -> None:
    """Free up to ``nbytes`` of the reservations that the caller is inside, for its own use."""
    for reference in _entered.get():
        if reservation := reference():
            nbytes -= reservation.draw(pool, nbytes, for_a_table)


class Memory:
    """A rank's budgets, as ``ctx.memory`` gives them."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager

    @property
    def device_budget(self) -> int:
        """The device budget in bytes. It is 0 on a CPU."""
        return self._manager.pools[Tier.DEVICE].budget if self._manager.gpu else 0

    @property
    def host_budget(self) -> int:
        """The host budget in bytes."""
        return self._manager.pools[Tier.HOST].budget

    @property
    def rmm(self) -> bool:
        """Whether stores that need no mapping take device memory from RMM's current resource.

        It changes nothing on a CPU.
        """
        return self._manager.rmm

    @rmm.setter
    def rmm(self, on: bool) -> None:
        if on and self._manager.gpu and not importlib.util.find_spec("rmm"):
            raise ValueError(
                "rmm is on, but RMM is not installed; pip install rmm-cu13 or rmm-cu12"
            )
        self._manager.rmm = bool(on)

    def reserve(self, size: int | float | str, tier: str | None = None) -> Reservation:
        """Spill until ``size`` is free, and give that much back to the driver or the system.

        ``size`` is bytes, text such as "1GiB", or a share of the budget. ``tier`` is "device" or
        "host"; by default, and on a CPU, it is where tables are worked on. Raises `OutOfMemory`
        if what cannot be spilled leaves too little.
        """
        return Reservation(self._manager, *self.parse_request(size, tier))

    def parse_request(self, size: int | float | str, tier: str | None) -> tuple[Tier, int]:
        """Internal: return the tier and the bytes that the arguments of `reserve` stand for."""
        if tier not in (None, "device", "host"):
            raise ValueError(f"{tier!r} is not a tier to reserve in; choose 'device' or 'host'")
        chosen = Tier.HOST if tier == "host" else self._manager.compute_tier
        budget = self._manager.pools[chosen].budget
        return chosen, 0 if size == 0 else size_in_bytes(parse_size(size), budget)

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self)
