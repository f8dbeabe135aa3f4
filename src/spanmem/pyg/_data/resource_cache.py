"""What a loader has built. Loaders that would build the same share it, and the last closes it."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from spanmem.collectives.values import all_gather
from spanmem.context import Context

_Built = TypeVar("_Built")


class _CachedResource:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.users = weakref.WeakSet[LoaderResources]()


_shared = weakref.WeakValueDictionary[Hashable, _CachedResource]()


class LoaderResources:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._held: list[_CachedResource] = []

    def own(self, value: _Built) -> _Built:
        self._hold(_CachedResource(value))
        return value

    def share(self, what: str, gist: Hashable, build: Callable[[], _Built]) -> _Built:
        """All ranks call this together. ``gist`` stands for the values that go into ``what``."""
        key = self._ctx.process_group, gist
        holding = _shared.get(key)
        answers = all_gather((gist, bool(holding and holding.users)), self._ctx)
        for rank, (theirs, _) in enumerate(answers):
            if theirs != answers[0][0]:
                raise ValueError(
                    f"ranks 0 and {rank} have different {what}; give every rank the same whole "
                    "graph, or put each rank's part in spanmem.pyg's FeatureStore and GraphStore"
                )
        # One rank's garbage collector may have dropped what another's has not.
        if not (holding and all(has for _, has in answers)):
            holding = _shared[key] = _CachedResource(build())
        self._hold(holding)
        value: _Built = holding.value
        return value

    def _hold(self, holding: _CachedResource) -> None:
        if self not in holding.users:
            holding.users.add(self)
            self._held.append(holding)

    def close(self) -> None:
        while self._held:
            holding = self._held.pop()
            holding.users.discard(self)
            if not holding.users:
                holding.value.close()
