"""Starts the ranks that an engine's settings ask for."""

import contextlib
from typing import Any

from spanmem import context
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.device.discovery import choose_devices
from spanmem.launch.rendezvous.bootstrap import EngineResources, join_job
from spanmem.launch.rendezvous.sockets import SocketRendezvous
from spanmem.launch.session import Session
from spanmem.polars._execution.ranks import ProcessRanks, Ranks, SessionRanks
from spanmem.query.warm_up import warm_up_device


def start_ranks(client: Any, given: dict[str, Any]) -> Ranks:
    """Start a session, or else one rank in this process.

    That rank shares the process's default budgets with other engines and with datasets, unless it
    is given settings of its own.
    """
    if client is not None:
        return SessionRanks(Session(client=client, **given), is_own=True)
    settings = Settings.resolve(**given)
    devices = choose_devices(settings.device)
    chosen: dict[str, Any] = given | {"device": "cuda" if devices else "cpu"}
    if (settings.ranks or len(devices)) > 1:
        return SessionRanks(Session(**chosen), is_own=True)
    if devices:
        warm_up_device(devices[0], settings.cache_dir)
    is_default_device = settings.device == Settings.resolve().device
    if given.keys() <= {"ranks", "device"} and is_default_device and not settings.profile:
        return ProcessRanks(context.resolve(None))
    settings = Settings.resolve(**chosen)
    with contextlib.closing(SocketRendezvous(0, 1, settings)) as rendezvous:
        return ProcessRanks(join_job(rendezvous, settings, EngineResources()), is_own=True)


def check_fit_for_job(ctx: Context, given: dict[str, Any]) -> None:
    """Raise if an engine was given settings that the running job's ranks do not have."""
    harmless: dict[str, list[object]] = {"ranks": [ctx.size], "device": ["auto", ctx.device]}
    for name, value in given.items():
        if value not in harmless.get(name, []):
            raise ValueError(
                f"{name}={value!r} cannot apply, since inside a job or sm.init() an engine uses "
                "those ranks; give it to them instead"
            )
