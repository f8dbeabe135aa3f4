"""Joins processes into a job when they know only their ranks, and perhaps torch's store."""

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

_join_numbers = itertools.count()


def join_ranks(rank: int, size: int, local_size: int, store: Any) -> Context:
    """Join the other ranks, and install and return the context. All ranks call this together.

    They meet through torch's ``store``. With none, they meet as their launcher has it, or else by
    MASTER_ADDR and MASTER_PORT.
    """
    if store is None and size > 1:
        launch = read_launch_environment()
        if (launch.rank, launch.size) == (rank, size):
            return attach.init()
    settings = Settings.resolve()
    join_number = next(_join_numbers)
    with contextlib.closing(SocketRendezvous(rank, size, settings)) as rendezvous:
        if size > 1 and store is not None:
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
            name = f"spanmem/{restarts}/{join_number}"
            _meet_through_store(rendezvous, torch.distributed.PrefixStore(name, store))
        elif size > 1:
            _meet_by_port(rendezvous, local_size >= size, join_number, settings)
        resources = EngineResources(
            rendezvous.address,
            runtime=current.installed(),
            make_runtime=partial(_make_runtime, _current_torch_device(settings)),
        )
        return context.install_context(join_job(rendezvous, settings, resources))


def _meet_through_store(rendezvous: SocketRendezvous, store: Any) -> None:
    """Exchange a random token and a host id. On one host, rank 0's token names the rendezvous."""

    def read_entry(rank: int) -> list[str]:
        try:
            return str(store.get(str(rank)).decode()).split(" ", 1)
        except RuntimeError as error:
            raise RankFailed(rank, f"{NOT_JOINED} ({error})") from None

    store.set(str(rendezvous.rank), f"{secrets.token_hex(16)} {hosts.host_id()}")
    tokens, host_ids = zip(*map(read_entry, range(rendezvous.size)), strict=True)
    if len(set(host_ids)) == 1:
        rendezvous.meet_on_this_host((os.geteuid(), tokens[0]))
    else:
        rendezvous.meet_across_hosts(_OpenTorchAddressStore(store))


def _meet_by_port(
    rendezvous: SocketRendezvous, is_one_host: bool, join_number: int, settings: Settings
) -> None:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            f"{rendezvous.size} ranks have nowhere to meet; start torch.distributed before "
            "making a communicator, or set MASTER_ADDR and MASTER_PORT"
        )
    identity = "wholegraph", os.environ["MASTER_PORT"], join_number
    if is_one_host:
        rendezvous.meet_on_this_host((os.geteuid(), identity))
    else:
        rendezvous.meet_across_hosts(
            TorchAddressStore(rendezvous.rank, identity, settings.startup_timeout)
        )


class _OpenTorchAddressStore:
    """An `AddressStore` in one of torch's stores that is open already."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._posted = False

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


def _current_torch_device(settings: Settings) -> DeviceInfo | None:
    """Return the GPU that the program has made current, since WholeGraph works on that one."""
    if not torch.cuda.is_initialized():
        return None
    uuid = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    for device in choose_devices(settings.device):
        if device.uuid.endswith(uuid):
            return device
    return None


def _make_runtime(
    wanted: DeviceInfo | None, settings: Settings, assigned: DeviceInfo | None, budgets: Budgets
) -> Runtime:
    """Make the rank's runtime on the ``wanted`` GPU, or else on the one that it was assigned."""
    return current.make_runtime(settings, wanted or assigned, budgets)
