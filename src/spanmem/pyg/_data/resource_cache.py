"""Lets loaders of the same data share the graphs and tensors that they build from it."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from spanmem.collectives.values import all_gather
from spanmem.context import Context

_Resource = TypeVar("_Resource")


class _CachedResource:
    """A value that has a ``close`` method, and the loaders that use it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.users = weakref.WeakSet[LoaderResources]()


_cache = weakref.WeakValueDictionary[Hashable, _CachedResource]()


class LoaderResources:
    """The graphs and tensors that one loader uses. Each is closed with its last user."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._in_use: list[_CachedResource] = []

    def own(self, value: _Resource) -> _Resource:
        """Return ``value``, which is closed with this loader and shared with no other."""
        self._use(_CachedResource(value))
        return value

    def get_or_build(
        self, what: str, fingerprint: Hashable, build: Callable[[], _Resource]
    ) -> _Resource:
        """Return the cached resource with this fingerprint, or else build it. All ranks call this.

        The fingerprint stands for the values that go into it, and must be the same on all ranks.
        ``what`` names those values in the error if it is not.
        """
        key = self._ctx.process_group, fingerprint
        resource = _cache.get(key)
        is_cached = bool(resource and resource.users)
        answers = all_gather((fingerprint, is_cached), self._ctx)
        fingerprints, cached_by_rank = zip(*answers, strict=True)
        for rank, theirs in enumerate(fingerprints):
            if theirs != fingerprints[0]:
                raise ValueError(
                    f"ranks 0 and {rank} have different {what}; give every rank the same whole "
                    "graph, or put each rank's part in spanmem.pyg's FeatureStore and GraphStore"
                )
        # One rank's garbage collector may have dropped what another's has not.
        if resource is None or not all(cached_by_rank):
            resource = _CachedResource(build())
            _cache[key] = resource
        self._use(resource)
        value: _Resource = resource.value
        return value

    def _use(self, resource: _CachedResource) -> None:
        if self not in resource.users:
            resource.users.add(self)
            self._in_use.append(resource)

    def close(self) -> None:
        while self._in_use:
            resource = self._in_use.pop()
            resource.users.discard(self)
            if not resource.users:
                resource.value.close()
