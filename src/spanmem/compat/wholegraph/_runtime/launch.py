"""WholeGraph's launch flags and agents, which tell a process its rank or spawn the ranks."""

import importlib.util
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.startup import DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT
from spanmem.config import whole_number

Main = Callable[[], object]


@dataclass(frozen=True)
class _ProcessIdentity:
    """A process's place among the ranks, and where they meet.

    The defaults are also those of the flags, and mean that a value is not set.
    """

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
"""The environment variable that has each field, unless a flag names another."""
_UNSET = _ProcessIdentity()
_identity = _UNSET


def add_distributed_launch_options(parser: ArgumentParser) -> None:
    """Add the flags that `distributed_launch` reads."""
    parser.add_argument("--launch-agent", default="mpi", help="mpi, pytorch or spawn")
    for name, variable in _VARIABLES.items():
        unset = getattr(_UNSET, name)
        words = name.replace("_", " ")
        parser.add_argument(_flag(name), type=type(unset), default=unset, help=f"the {words}")
        parser.add_argument(
            _flag(_variable_option(name)),
            default=variable,
            help=f"the variable that has the {words}",
        )


def distributed_launch(args: Namespace, main_func: Main) -> None:
    """Call ``main_func`` as each of this process's ranks: one, unless the agent is "spawn".

    For that agent, ``--rank`` and ``--world-size`` count hosts.
    """
    agents = {"mpi": _under_mpi, "pytorch": _under_torchrun, "spawn": _spawn}
    agent = agents[one_of("--launch-agent", args.launch_agent, agents)]
    agent(args, main_func)


def get_rank() -> int:
    """Return the rank that `distributed_launch` found, or -1."""
    return _identity.rank


def get_world_size() -> int:
    """Return the number of ranks that `distributed_launch` found, or -1."""
    return _identity.world_size


def get_local_rank() -> int:
    """Return the rank on this host that `distributed_launch` found, or -1."""
    return _identity.local_rank


def get_local_size() -> int:
    """Return the number of ranks on this host that `distributed_launch` found, or -1."""
    return _identity.local_size


def get_master_addr() -> str:
    """Return the master's address that `distributed_launch` found, or an empty string."""
    return _identity.master_addr


def get_master_port() -> int:
    """Return the master's port that `distributed_launch` found, or -1."""
    return _identity.master_port


def is_main_process() -> bool:
    """Return whether `distributed_launch` found this to be rank 0."""
    return _identity.rank == 0


def _under_mpi(args: Namespace, main: Main) -> None:
    if not importlib.util.find_spec("mpi4py"):
        raise ImportError(
            "the launch agent 'mpi' needs mpi4py; run pip install mpi4py, or give "
            "--launch-agent spawn or pytorch"
        )
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    on_this_host = everyone.Split_type(MPI.COMM_TYPE_SHARED)
    local_rank = on_this_host.Get_rank()
    local_size = on_this_host.Get_size()
    on_this_host.Free()
    master_addr, master_port = _master(args)
    identity = _ProcessIdentity(
        rank=everyone.Get_rank(),
        world_size=everyone.Get_size(),
        local_rank=local_rank,
        local_size=local_size,
        master_addr=master_addr,
        master_port=master_port,
    )
    _run(identity, main)


def _under_torchrun(args: Namespace, main: Main) -> None:
    flagged = {name: _from_flag_or_variable(args, name) for name in ("local_rank", "local_size")}
    others = {name: _from_variable(args, name) for name in _VARIABLES if name not in flagged}
    _run(_ProcessIdentity(**flagged, **others), main)


def _spawn(args: Namespace, main: Main) -> None:
    count = whole_number("--local-size", _from_flag_or_variable(args, "local_size", 1), 1)
    host = _from_flag_or_variable(args, "rank", 0)
    hosts = _from_flag_or_variable(args, "world_size", 1)
    master_addr, master_port = _master(args)
    first = _ProcessIdentity(
        rank=host * count,
        world_size=hosts * count,
        local_rank=0,
        local_size=count,
        master_addr=master_addr,
        master_port=master_port,
    )
    if count == 1:
        _run(first, main)
    else:
        torch.multiprocessing.spawn(_run_spawned, (first, main), count)


def _run_spawned(index: int, first: _ProcessIdentity, main: Main) -> None:
    _run(replace(first, rank=first.rank + index, local_rank=index), main)


def _run(identity: _ProcessIdentity, main: Main) -> None:
    global _identity
    _identity = identity
    for name in ("rank", "world_size", "master_addr", "master_port"):
        os.environ[_VARIABLES[name]] = str(getattr(identity, name))
    main()


def _master(args: Namespace) -> tuple[str, int]:
    address = _from_flag_or_variable(args, "master_addr", DEFAULT_MASTER_ADDR)
    port = _from_flag_or_variable(args, "master_port", DEFAULT_MASTER_PORT)
    return address, port


def _from_flag_or_variable(args: Namespace, name: str, default: object = None) -> Any:
    value = getattr(args, name)
    return _from_variable(args, name, default) if value == getattr(_UNSET, name) else value


def _from_variable(args: Namespace, name: str, default: object = None) -> Any:
    variable = getattr(args, _variable_option(name))
    value = os.environ.get(variable, default)
    if value is None:
        raise ValueError(f"{variable} is not set; start with torchrun, or choose another agent")
    field_type = type(getattr(_UNSET, name))
    try:
        return field_type(value)
    except ValueError:
        raise ValueError(f"{variable} is {value!r}, which is not a number") from None


def _variable_option(name: str) -> str:
    """Return the option that names the environment variable for this field."""
    return f"launch_env_name_{'world_rank' if name == 'rank' else name}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
