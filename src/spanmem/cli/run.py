"""``spanmem run`` starts copies of a script on this host, as the ranks of one job."""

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
from spanmem.config import MAX_RANKS, Settings, whole_number

if TYPE_CHECKING:
    from spanmem.device.discovery import DeviceInfo
    from spanmem.device.numa import NumaBinding
    from spanmem.launch.launchers.scripts import ScriptSpec

_BINDINGS = ("cpu", "memory", "network")
_OUTER_TORCHRUN_PREFIXES = ("LOCAL_RANK", "TORCHELASTIC_")
"""The variables that ranks must not inherit from a torchrun that started this command."""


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
    trace = Settings.explicit(profile=profile)["profile"] if profile else None
    if trace:
        exports = (*exports, f"SPANMEM_PROFILE={trace}")
        stamp_before = trace_file(trace).stamp()
    specs = plan(words, module=module, size=size, gpus=gpus, exports=exports, bind_to=bind_to)
    scripts = ScriptProcesses(specs, tag_output=tag_output, warn_unbound=bool(bind_to))
    with closing(scripts):
        try:
            status = scripts.wait()
            signals.ignore()
        except signals.StoppedBySignal as stopped:
            scripts.forward_signal(stopped.number)
            raise
    if trace and not status and trace_file(trace).stamp() == stamp_before:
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
    """Return each rank's command, environment and binding.

    This raises for whatever cannot work, before any process has started.
    """
    from spanmem.launch.launchers.scripts import ScriptSpec

    if size is not None:
        whole_number("-n", size, 1, MAX_RANKS)
    kinds = _binding_kinds(bind_to)
    exported = _parse_exports(exports)
    command_line = _command_line(words, module, os.environ | exported)
    devices = _choose_devices(gpus, os.environ | exported)
    size = size or len(devices) or 1

    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_OUTER_TORCHRUN_PREFIXES)
    }
    torch_variables = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
    }
    job_id = secrets.token_hex(16)

    specs = []
    for rank in range(size):
        first = rank % (len(devices) or 1)
        own_first = devices[first:] + devices[:first]
        binding = _binding(rank, size, own_first, kinds, was_asked=bool(bind_to))
        environment = {  # a later entry overrides an earlier one
            **binding.variables(),
            **inherited,
            **torch_variables,
            "RANK": str(rank),
            **exported,
            "SPANMEM_RUN_SIZE": str(size),
            "SPANMEM_RUN_ID": job_id,
            "SPANMEM_RUN_RANK": str(rank),
        }
        if devices:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(device.uuid for device in own_first)
        elif gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        specs.append(ScriptSpec(command_line, environment, binding))
    return specs


def _binding(
    rank: int, size: int, devices: "list[DeviceInfo]", kinds: Collection[str], *, was_asked: bool
) -> "NumaBinding":
    """Bind a rank near its GPU, ``devices[0]``. One with no GPU is bound only on request."""
    from spanmem.device import host, numa

    if devices:
        return numa.NumaBinding.around(host.cpus_near(devices[0].cpus), kinds)
    if was_asked:
        return numa.NumaBinding.around(numa.share_of(os.sched_getaffinity(0), rank, size), kinds)
    return numa.NumaBinding()


def _binding_kinds(asked: Collection[str]) -> Collection[str]:
    """Return which of `_BINDINGS` the values of --bind-to stand for."""
    kinds = set(asked) - {"none"}
    if "none" in asked and kinds:
        other = min(kinds)
        raise ValueError(f"--bind-to none contradicts --bind-to {other}; leave one of them out")
    return _BINDINGS if not asked or "all" in asked else kinds


def _parse_exports(exports: Sequence[str]) -> dict[str, str]:
    exported = {}
    for export in exports:
        name, equals, value = export.partition("=")
        if not (name and equals):
            raise ValueError(f"-x {export!r} sets nothing; write -x {name or 'NAME'}=VALUE")
        exported[name] = value
    return exported


def _command_line(words: Sequence[str], module: bool, environment: dict[str, str]) -> list[str]:
    """Return the command that runs a module, a Python script or any other program."""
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


def _choose_devices(gpus: str | None, environment: dict[str, str]) -> "list[DeviceInfo]":
    """Return the GPUs that -g names, or else those that the ranks' ``environment`` shows."""
    from spanmem.device.discovery import UnknownDevice, visible_devices

    if environment.get("SPANMEM_DEVICE") == "cpu":
        return []
    if gpus is None:
        exported = environment.get("CUDA_VISIBLE_DEVICES")
        is_inherited = exported == os.getenv("CUDA_VISIBLE_DEVICES")
        return visible_devices(None if is_inherited else exported)
    try:
        return visible_devices(gpus)
    except UnknownDevice as error:
        raise UnknownDevice(str(error).replace("CUDA_VISIBLE_DEVICES", "-g")) from None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
