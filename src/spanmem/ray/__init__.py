"""Ranks as Ray actors: `run` and `Session`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from spanmem.launch import driver as _driver
from spanmem.launch import session as _session
from spanmem.ray._launcher import RayLauncherFactory as _RayLauncherFactory

__all__ = ["Session", "run"]

_Result = TypeVar("_Result")


class Session(_session.Session):
    """A `spanmem.Session` whose ranks are actors on the cluster that ``ray.init`` connected to.

    ``ranks`` defaults to one for each of the cluster's GPUs, or without any to one a node.
    ``actor_options`` go to Ray, and replace those that spanmem would choose. The other keywords
    are the settings of `spanmem.Session`. If Ray is not running, this starts it.
    """

    def __init__(self, *, actor_options: Mapping[str, Any] | None = None, **settings: Any) -> None:
        self._driver = _driver.SessionDriver()
        self._driver.start(_RayLauncherFactory(actor_options), settings)


def run(
    job: Callable[..., _Result],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    retries: int = 0,
    actor_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[_Result]:
    """Call ``job(ctx, *args, **kwargs)`` on fresh actors, and give the results in rank order.

    It fails and retries as `spanmem.run` does, and takes the settings of `Session`.
    """
    call = _driver.pickle_call(job, args, kwargs)
    return _driver.run_with_retries(_RayLauncherFactory(actor_options), call, settings, retries)
