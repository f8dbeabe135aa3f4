"""Remembers the footers that were checked lately, so that each is parsed once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Footer = TypeVar("_Footer", bound=_Sized)


class FooterCache(Generic[_Footer]):
    """Keeps the most recently used footers, within ``max_bytes``. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries = OrderedDict[Hashable, _Footer]()
        self._nbytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _Footer | None:
        """Return the footer that is kept under a key, if any."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add(self, key: Hashable, metadata: _Footer) -> None:
        """Keep a footer, unless it alone is too large, and drop the oldest to make room."""
        with self._lock:
            if key in self._entries or metadata.nbytes > self._max_bytes:
                return
            self._entries[key] = metadata
            self._nbytes += metadata.nbytes
            while self._nbytes > self._max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self._nbytes -= oldest.nbytes
