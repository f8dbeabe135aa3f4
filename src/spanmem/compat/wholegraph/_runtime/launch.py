"""The flags and agents that tell a process its rank, or start the processes of a host."""

import importlib.util
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.startup import DEFAULT_MASTER
from spanmem.config import whole_number

Main = Callable[[], object]


@dataclass(frozen=True)
class _ProcessIdentity:
    """The defaults are also those of the flags, and mean that nothing was said."""

    rank: int = -1
    world_size: int = -1
    local_rank: int = -1
    local_size: int = -1
    master_addr: str = ""
    master_port: int = -1


_VARIABLES = {
    "rank": "RANK",
    "world_size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
}
_UNSAID = _place = _ProcessIdentity()


def add_distributed_launch_options(parser: ArgumentParser) -> None:
    """The flags that `distributed_launch` reads."""
    parser.add_argument("--launch-agent", default="mpi", help="mpi, pytorch or spawn")
    for name, variable in _VARIABLES.items():
        unsaid, words = getattr(_UNSAID, name), name.replace("_", " ")
        parser.add_argument(_flag(name), type=type(unsaid), default=unsaid, help=f"the {words}")
        parser.add_argument(
            _flag(_naming(name)), default=variable, help=f"the variable that has the {words}"
        )


def distributed_launch(args: Namespace, main_func: Main) -> None:
    """Call ``main_func`` as each of this process's ranks: one, unless the agent is "spawn".

    For that agent, ``--rank`` and ``--world-size`` count hosts.
    """
    agents = {"mpi": _under_mpi, "pytorch": _under_torchrun, "spawn": _spawn}
    agents[one_of("--launch-agent", args.launch_agent, agents)](args, main_func)


def get_rank() -> int:
    """As `distributed_launch` found it, or -1."""
    return _place.rank


def get_world_size() -> int:
    """As `distributed_launch` found it, or -1."""
    return _place.world_size


def get_local_rank() -> int:
    """As `distributed_launch` found it, or -1."""
    return _place.local_rank


def get_local_size() -> int:
    """As `distributed_launch` found it, or -1."""
    return _place.local_size


def get_master_addr() -> str:
    """As `distributed_launch` found it, or empty."""
    return _place.master_addr


def get_master_port() -> int:
    """As `distributed_launch` found it, or -1."""
    return _place.master_port


def is_main_process() -> bool:
    """Whether `distributed_launch` found this to be rank 0."""
    return _place.rank == 0


def _under_mpi(args: Namespace, main: Main) -> None:
    if not importlib.util.find_spec("mpi4py"):
        raise ImportError(
            "the launch agent 'mpi' needs mpi4py; run pip install mpi4py, or give "
            "--launch-agent spawn or pytorch"
        )
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    near = everyone.Split_type(MPI.COMM_TYPE_SHARED)
    numbers = everyone.Get_rank(), everyone.Get_size(), near.Get_rank(), near.Get_size()
    near.Free()
    _run(_ProcessIdentity(*numbers, *_master(args)), main)


def _under_torchrun(args: Namespace, main: Main) -> None:
    flagged = {name: _said(args, name) for name in ("local_rank", "local_size")}
    others = {name: _from_variable(args, name) for name in _VARIABLES if name not in flagged}
    _run(_ProcessIdentity(**flagged, **others), main)


def _spawn(args: Namespace, main: Main) -> None:
    count = whole_number("--local-size", _said(args, "local_size", 1), 1)
    host, hosts = _said(args, "rank", 0), _said(args, "world_size", 1)
    first = _ProcessIdentity(host * count, hosts * count, 0, count, *_master(args))
    if count == 1:
        _run(first, main)
    else:
        torch.multiprocessing.spawn(_run_spawned, (first, main), count)


def _run_spawned(index: int, first: _ProcessIdentity, main: Main) -> None:
    _run(replace(first, rank=first.rank + index, local_rank=index), main)


def _run(place: _ProcessIdentity, main: Main) -> None:
    global _place
    _place = place
    for name in ("rank", "world_size", "master_addr", "master_port"):
        os.environ[_VARIABLES[name]] = str(getattr(place, name))
    main()


def _master(args: Namespace) -> tuple[str, int]:
    address, port = DEFAULT_MASTER.values()
    return _said(args, "master_addr", address), _said(args, "master_port", int(port))


def _said(args: Namespace, name: str, default: object = None) -> Any:
    value = getattr(args, name)
    return _from_variable(args, name, default) if value == getattr(_UNSAID, name) else value


def _from_variable(args: Namespace, name: str, default: object = None) -> Any:
    variable = getattr(args, _naming(name))
    if (value := os.environ.get(variable, default)) is None:
        raise ValueError(f"{variable} is not set; start with torchrun, or choose another agent")
    try:
        return type(getattr(_UNSAID, name))(value)
    except ValueError:
        raise ValueError(f"{variable} is {value!r}, which is not a number") from None


def _naming(name: str) -> str:
    """The option that says which variable has this."""
    return f"launch_env_name_{'world_rank' if name == 'rank' else name}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
