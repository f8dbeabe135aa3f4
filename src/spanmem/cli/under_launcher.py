"""Runs a command once among all the processes of torchrun, mpiexec or srun, as its ranks."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from spanmem.cli import signals
from spanmem.collectives.values import all_gather, all_to_all, barrier, broadcast
from spanmem.context import Context
from spanmem.errors import RankFailed, failure_summary
from spanmem.launch.attach import init, wait_for_all_ranks
from spanmem.launch.rendezvous.address_stores import NOT_JOINED, FileAddressStore
from spanmem.launch.topology.job_topology import check_same_on_all_ranks
from spanmem.threads import start_thread

_Summary = TypeVar("_Summary")
_REMINDER_SECONDS = 15


def real_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def run_on_launcher_ranks(
    command: Callable[..., _Summary],
    target: str,
    settings: dict[str, Any],
    shared_arguments: dict[str, str],
) -> _Summary | None:
    """Run a command that writes ``target``, as one job of all the launcher's processes.

    Rank 0 calls ``command(run=...)``, and alone gets a summary. All must have the same
    ``shared_arguments``. Processes that turn out not to share ``target`` each call
    ``command(**settings)`` instead, as separate jobs.
    """
    target = real_path(target)
    existing_parents = (str(parent) for parent in Path(target).parents if os.path.isdir(parent))
    folder = next(existing_parents, target)
    if ctx := _join_other_ranks(folder, target, settings):
        with ctx:
            same_target = len(set(all_gather(target))) == 1
            if same_target and _all_ranks_see(ctx, folder):
                check_same_on_all_ranks(all_gather(shared_arguments), "ranks that share an OUT")
                return _run_together(ctx, command)
    return command(**settings)


def _all_ranks_see(ctx: Context, folder: str) -> bool:
    """Return whether the folder is shared. Hosts may each have a disk of their own at one path."""
    marker = FileAddressStore(folder, broadcast(secrets.token_hex()), "OUT")
    with contextlib.closing(marker):
        if ctx.rank == 0:
            marker.post("here")
        barrier()
        return all(all_gather(marker.read()))


def _run_together(ctx: Context, command: Callable[..., _Summary]) -> _Summary | None:
    def run_job(call: tuple[Any, ...] | None) -> list[Any]:
        """Run rank 0's job and arguments on every rank, and gather the results on rank 0."""
        job, *arguments = broadcast(call)
        result = job(ctx, *arguments)
        return list(all_to_all({0: result}).values())

    summary = None
    if ctx.rank == 0:
        summary = command(run=lambda on_progress, *call: run_job(call))
    else:
        run_job(None)
        signals.ignore()
    barrier()  # so that no rank succeeds unless the output is there
    return summary


def _join_other_ranks(folder: str, target: str, settings: dict[str, Any]) -> Context | None:
    """Return this rank's context, or None if the other processes never run the command."""
    finished = threading.Event()
    start_thread("reminder", _remind_unless, finished)
    try:
        wait_for_all_ranks(FileAddressStore(folder, target, "OUT"), settings)
        return init(**settings)
    except RankFailed as error:
        if not error.reason.startswith(NOT_JOINED):
            raise
        click.echo(f"spanmem: {failure_summary(error)}, so this process runs alone", err=True)
        return None
    finally:
        finished.set()


def _remind_unless(finished: threading.Event) -> None:
    if not finished.wait(_REMINDER_SECONDS):
        click.echo(
            "spanmem: waiting for the launcher's other ranks; to run alone, give --ranks 1",
            err=True,
        )
