"""``spanmem run``"""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Collection, Sequence
from contextlib import closing
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from spanmem.cli import signals
from spanmem.config import MOST_RANKS, Settings, whole_number

if TYPE_CHECKING:
    from spanmem.device.discovery import DeviceInfo
    from spanmem.launch.launchers.scripts import ScriptSpec

_BINDINGS = ("cpu", "memory", "network")


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-n", "size", type=int, metavar="N", help="Default: one rank a GPU, or one on a CPU.")
@click.option("-g", "gpus", metavar="GPU[,GPU]", help="Default: the visible ones.")
@click.option("-x", "exports", multiple=True, metavar="NAME=VALUE", help="Set this in every rank.")
@click.option("-m", "module", is_flag=True, help="SCRIPT names a module, as in python -m.")
@click.option("--tag-output", is_flag=True, help="Start each line of output with its [rank].")
@click.option(
    "--bind-to",
    multiple=True,
    type=click.Choice([*_BINDINGS, "all", "none"]),
    help="Keep each rank near its GPU; may be repeated. Default: all, or none without a GPU.",
)
@click.option("--profile", metavar="FILE", help="Write a trace of all ranks, for `spanmem report`.")
@click.argument("words", nargs=-1, required=True, metavar="SCRIPT [ARGS]...")
def command(
    size: int | None,
    gpus: str | None,
    exports: tuple[str, ...],
    module: bool,
    tag_output: bool,
    bind_to: tuple[str, ...],
    profile: str | None,
    words: tuple[str, ...],
) -> None:
    """Start copies of a script on this host, which sm.init() joins.

    SCRIPT is a .py file or any other program, and gets ARGS as they are. The exit status is that
    of the first rank to fail.
    """
    from spanmem.launch.launchers.scripts import ScriptProcesses
    from spanmem.profiling.trace_writer import trace_file

    if tag_output:
        exports = ("PYTHONUNBUFFERED=1", *exports)
    trace = Settings.chosen(profile=profile)["profile"] if profile else None
    if trace:
        exports, earlier = (*exports, f"SPANMEM_PROFILE={trace}"), trace_file(trace).stamp()
    ranks = plan(words, module=module, size=size, gpus=gpus, exports=exports, bind_to=bind_to)
    with closing(
        ScriptProcesses(ranks, tag_output=tag_output, warn_unbound=bool(bind_to))
    ) as scripts:
        try:
            status = scripts.wait()
            signals.ignore()
        except signals.StoppedBySignal as stopped:
            scripts.pass_on(stopped.number)
            raise
    if trace and not status and trace_file(trace).stamp() == earlier:
        click.echo("spanmem: no trace was written; the script must call sm.init()", err=True)
    sys.exit(status)


def plan(
    words: Sequence[str],
    *,
    module: bool = False,
    size: int | None = None,
    gpus: str | None = None,
    exports: Sequence[str] = (),
    bind_to: Collection[str] = (),
) -> "list[ScriptSpec]":
    """Raises for whatever cannot work, before any process has started."""
    from spanmem.device import host, numa
    from spanmem.launch.launchers.scripts import ScriptSpec

    if size is not None:
        whole_number("-n", size, 1, MOST_RANKS)
    kinds, exported = _binding_kinds(bind_to), _parse_exports(exports)
    given = os.environ | exported
    line, cards = _command_line(words, module, given), _cards(gpus, given)
    size = size or len(cards) or 1
    outer = ("LOCAL_RANK", "TORCHELASTIC_")  # an outer torchrun's
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    for_torch = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
    }
    job = {"SPANMEM_RUN_SIZE": str(size), "SPANMEM_RUN_ID": secrets.token_hex(16)}
    ranks = []
    for rank in range(size):
        turn, bound = rank % (len(cards) or 1), numa.NumaBinding()
        if cards:
            bound = numa.NumaBinding.around(host.cpus_near(cards[turn].cpus), kinds)
        elif bind_to:
            share = numa.share_of(os.sched_getaffinity(0), rank, size)
            bound = numa.NumaBinding.around(share, kinds)
        environment = bound.variables() | inherited | for_torch | {"RANK": str(rank)} | exported
        environment |= job | {"SPANMEM_RUN_RANK": str(rank)}
        if cards:
            rotated = (*cards[turn:], *cards[:turn])
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in rotated)
        elif gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        ranks.append(ScriptSpec(line, environment, bound))
    return ranks


def _binding_kinds(asked: Collection[str]) -> Collection[str]:
    if "none" in asked and (others := sorted(set(asked) - {"none"})):
        raise ValueError(f"--bind-to none contradicts --bind-to {others[0]}; leave one of them out")
    return _BINDINGS if not asked or "all" in asked else set(asked) - {"none"}


def _parse_exports(exports: Sequence[str]) -> dict[str, str]:
    exported = {}
    for export in exports:
        name, equals, value = export.partition("=")
        if not (name and equals):
            raise ValueError(f"-x {export!r} sets nothing; write -x {name or 'NAME'}=VALUE")
        exported[name] = value
    return exported


def _command_line(words: Sequence[str], module: bool, environment: dict[str, str]) -> list[str]:
    first = words[0]
    if module:
        package = first.partition(".")[0]
        folders = ["", *environment.get("PYTHONPATH", "").split(os.pathsep)]
        if not (package and (PathFinder.find_spec(package, folders) or find_spec(package))):
            raise ValueError(f"no module {first!r}; install it, or add its folder to PYTHONPATH")
        return [sys.executable, "-m", *words]
    if first.endswith(".py"):
        if not os.path.isfile(first):
            raise FileNotFoundError(f"no script {first!r}; give its path from {os.getcwd()}")
        return [sys.executable, "--", *words]
    if not shutil.which(first, path=environment.get("PATH")):
        if os.path.isfile(first):
            path = os.path.join("" if os.sep in first else os.curdir, first)
            raise OSError(f"cannot run {first!r}; make it executable, and name it as {path}")
        raise FileNotFoundError(f"no program {first!r}; give its path, or add its folder to PATH")
    return list(words)


def _cards(gpus: str | None, environment: dict[str, str]) -> "list[DeviceInfo]":
    from spanmem.device.discovery import UnknownDevice, visible_cards

    if environment.get("SPANMEM_DEVICE") == "cpu":
        return []
    if gpus is None:
        exported = environment.get("CUDA_VISIBLE_DEVICES")
        return visible_cards(None if exported == os.getenv("CUDA_VISIBLE_DEVICES") else exported)
    try:
        return visible_cards(gpus)
    except UnknownDevice as error:
        raise UnknownDevice(str(error).replace("CUDA_VISIBLE_DEVICES", "-g")) from None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
