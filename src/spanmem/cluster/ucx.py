"""Turns the ``enable_*`` options into the Dask settings that distributed-ucxx reads."""

import importlib.util
from dataclasses import astuple, dataclass
from typing import Any

import dask

from spanmem.cluster.packages import require

NAMESPACE = "distributed-ucxx"


@dataclass(frozen=True)
class UcxTransports:
    """Which of UCX's transports are enabled. None lets UCX choose."""

    tcp: bool | None = None
    infiniband: bool | None = None
    nvlink: bool | None = None
    rdmacm: bool | None = None

    def protocol(self, given: str | None) -> str | None:
        """Check a protocol's name, and return it. Enabling a transport selects UCX."""
        name = given and given.removesuffix("://")
        if any(astuple(self)):
            if name not in (None, "ucx", "ucxx"):
                raise TypeError(
                    f"enabling InfiniBand, NVLink, RDMACM or TCP over UCX needs protocol='ucx', "
                    f"not {name!r}; change the protocol or drop the option"
                )
            name = name or "ucx"
        if name in ("ucx", "ucxx"):
            require("distributed_ucxx", "UCX", "distributed-ucxx-cu{cuda}")
        elif name not in (None, "tcp", "tls", "ws", "wss"):
            raise ValueError(f"{given!r} is not a protocol; choose 'tcp', 'tls' or 'ucx'")
        return name

    def settings(self) -> dict[str, bool | None]:
        """Return these choices under their names in Dask's settings."""
        chosen = {"tcp": self.tcp, "infiniband": self.infiniband, "nvlink": self.nvlink}
        # UCX takes only a list of what to use, so to disable one is to enable the others.
        if False in chosen.values() and not any(chosen.values()):
            chosen = {name: value is None for name, value in chosen.items()}
        return {**chosen, "rdmacm": self.rdmacm, "cuda-copy": any(chosen.values()) or None}

    def apply(self, on_a_gpu: bool) -> None:
        """Change Dask's settings, for this process and the workers that it starts from now on."""
        if importlib.util.find_spec("distributed_ucxx"):
            settings = self.settings() | {"create-cuda-context": on_a_gpu or None}
            for name, value in settings.items():
                if value is not None:
                    dask.config.set({f"{NAMESPACE}.{name}": value})


def get_ucx_config(
    enable_tcp_over_ucx: bool | None = None,
    enable_infiniband: bool | None = None,
    enable_nvlink: bool | None = None,
    enable_rdmacm: bool | None = None,
) -> dict[str, Any] | None:
    """Return Dask's ``distributed-ucxx`` settings with these choices, or None without it."""
    if not importlib.util.find_spec("distributed_ucxx"):
        return None
    chosen = UcxTransports(enable_tcp_over_ucx, enable_infiniband, enable_nvlink, enable_rdmacm)
    return {**dask.config.get(NAMESPACE, {}), **chosen.settings(), "create-cuda-context": True}
