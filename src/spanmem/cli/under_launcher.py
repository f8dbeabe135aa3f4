"""Runs a command once among all of a launcher's processes, which are its ranks."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from spanmem.cli import signals
from spanmem.collectives.values import all_gather, all_to_all, barrier, broadcast
from spanmem.context import Context
from spanmem.errors import RankFailed, in_short
from spanmem.launch.attach import init, wait_for_all_ranks
from spanmem.launch.rendezvous.address_stores import NOT_JOINED, FileAddressStore
from spanmem.launch.topology.job_topology import check_same_on_all_ranks

_Summary = TypeVar("_Summary")
_REMINDER_SECONDS = 15


def resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def as_a_rank(
    command: Callable[..., _Summary], target: str, settings: dict[str, Any], alike: dict[str, str]
) -> _Summary | None:
    """Rank 0 calls ``command(run=...)``, and alone gets a summary.

    Processes that turn out not to share ``target`` each call ``command(**settings)`` instead. Those
    that do must share the arguments in ``alike`` too.
    """
    target = resolved(target)
    folder = next(filter(os.path.isdir, map(str, Path(target).parents)), target)
    if ctx := _join(folder, target, settings):
        with ctx:
            if len(set(all_gather(target))) == 1 and _all_see(ctx, folder):
                check_same_on_all_ranks(all_gather(alike), "ranks that share an OUT")
                return _together(ctx, command)
    return command(**settings)


def _all_see(ctx: Context, folder: str) -> bool:
    """Hosts may each have a disk of their own at one path."""
    with contextlib.closing(
        FileAddressStore(folder, broadcast(secrets.token_hex()), "OUT")
    ) as board:
        if ctx.rank == 0:
            board.post("here")
        barrier()
        return all(all_gather(board.read()))


def _together(ctx: Context, command: Callable[..., _Summary]) -> _Summary | None:
    def take_part(call: tuple[Any, ...] | None) -> list[Any]:
        job, *arguments = broadcast(call)
        return list(all_to_all({0: job(ctx, *arguments)}).values())

    summary = None
    if ctx.rank == 0:
        summary = command(run=lambda on_news, *call: take_part(call))
    else:
        take_part(None)
        signals.ignore()
    barrier()  # so that no rank succeeds unless the output is there
    return summary


def _join(folder: str, target: str, settings: dict[str, Any]) -> Context | None:
    say = partial(click.echo, err=True)
    waiting = "spanmem: waiting for the launcher's other ranks; to run alone, give --ranks 1"
    (reminder := threading.Timer(_REMINDER_SECONDS, say, [waiting])).start()
    try:
        wait_for_all_ranks(FileAddressStore(folder, target, "OUT"), settings)
        return init(**settings)
    except RankFailed as error:
        if not error.reason.startswith(NOT_JOINED):
            raise
        say(f"spanmem: {in_short(error)}, so this process runs alone")
        return None
    finally:
        reminder.cancel()
