"""Makes ranks of processes that know only their numbers, and perhaps torch's store."""

import contextlib
import itertools
import os
import secrets
from functools import partial
from typing import Any

import torch

from spanmem import context
from spanmem.comm import hosts
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.errors import RankFailed
from spanmem.launch import attach
from spanmem.launch.rendezvous.address_stores import NOT_JOINED, TorchAddressStore
from spanmem.launch.rendezvous.bootstrap import EngineResources, join_job
from spanmem.launch.rendezvous.environment import read_launch_environment
from spanmem.launch.rendezvous.sockets import SocketRendezvous
from spanmem.memory.budgets import Budgets
from spanmem.runtime import current
from spanmem.runtime.runtime import Runtime

_rounds = itertools.count()


def enter(rank: int, size: int, local_size: int, store: Any) -> Context:
    """All ranks call this. They meet through ``store``, or else as their launcher has it."""
    if store is None and size > 1:
        launch = read_launch_environment()
        if (launch.rank, launch.size) == (rank, size):
            return attach.init()
    settings, turn = Settings.resolve(), next(_rounds)
    with contextlib.closing(SocketRendezvous(rank, size, settings)) as star:
        if size > 1 and store is not None:
            name = f"spanmem/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{turn}"
            _meet_through(star, torch.distributed.PrefixStore(name, store))
        elif size > 1:
            _meet_by_port(star, local_size >= size, turn, settings)
        furnish = partial(_furnish, _torchs_card(settings))
        site = EngineResources(star.address, runtime=current.installed(), make_runtime=furnish)
        return context.install_context(join_job(star, settings, site))


def _meet_through(star: SocketRendezvous, store: Any) -> None:
    def hear(rank: int) -> list[str]:
        try:
            return str(store.get(str(rank)).decode()).split(" ", 1)
        except RuntimeError as error:
            raise RankFailed(rank, f"{NOT_JOINED} ({error})") from None

    store.set(str(star.rank), f"{secrets.token_hex(16)} {hosts.host_id()}")
    tokens, homes = zip(*map(hear, range(star.size)), strict=True)
    if len(set(homes)) == 1:
        star.meet_on_this_host((os.geteuid(), tokens[0]))
    else:
        star.meet_across_hosts(_StoreBoard(store))


def _meet_by_port(star: SocketRendezvous, one_host: bool, turn: int, settings: Settings) -> None:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            f"{star.size} ranks have nowhere to meet; start torch.distributed before making a "
            "communicator, or set MASTER_ADDR and MASTER_PORT"
        )
    identity = "wholegraph", os.environ["MASTER_PORT"], turn
    if one_host:
        star.meet_on_this_host((os.geteuid(), identity))
    else:
        star.meet_across_hosts(TorchAddressStore(star.rank, identity, settings.startup_timeout))


class _StoreBoard:
    """A `Board` in a store that is open already."""

    def __init__(self, store: Any) -> None:
        self._store, self._posted = store, False

    def __str__(self) -> str:
        return "the store of torch's process group"

    def post(self, notice: str) -> None:
        self._store.set("notice", notice)
        self._posted = True

    def read(self) -> str | None:
        return self._store.get("notice").decode() if self._store.check(["notice"]) else None

    def close(self) -> None:
        if self._posted:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key("notice")


def _torchs_card(settings: Settings) -> DeviceInfo | None:
    """WholeGraph works on whichever GPU the program has made current."""
    if not torch.cuda.is_initialized():
        return None
    uuid = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    return next(
        (card for card in choose_devices(settings.device) if card.uuid.endswith(uuid)), None
    )


def _furnish(
    wanted: DeviceInfo | None, settings: Settings, dealt: DeviceInfo | None, room: Budgets
) -> Runtime:
    return current.make_runtime(settings, wanted or dealt, room)
