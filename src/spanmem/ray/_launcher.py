"""Runs a session's ranks as Ray actors."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from typing import Any

try:
    import ray
except ImportError as error:
    raise ImportError("spanmem.ray needs Ray; run pip install ray") from error
from ray.exceptions import ActorUnschedulableError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from spanmem.comm.transports.protocol import DIED
from spanmem.config import Settings
from spanmem.errors import DeviceUnusable
from spanmem.launch.launchers.remote import RemoteLauncher
from spanmem.launch.ranks.hosted import HostedRank, RemoteMethod
from spanmem.launch.ranks.server import make_dedicated_runtime
from spanmem.launch.rendezvous.bootstrap import EngineResources

_NodeInfo = dict[str, Any]
"""An item of ``ray.nodes()``."""
_ActorOptions = dict[str, Any]
_DEAD_NODE_SECONDS = 60.0


class SpanmemRank:
    """The actor that hosts one rank. Ray shows this name in its logs and its dashboard."""

    _rank: HostedRank | None = None

    async def handle(self, method: RemoteMethod, argument: Any) -> Any:
        if self._rank is None:
            # Ray would warn of blocking calls in an async actor, but jobs have their own thread.
            os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")
            engine = EngineResources(
                address=ray.util.get_node_ip_address(), make_runtime=make_dedicated_runtime
            )
            self._rank = HostedRank(engine, shares_process=False)
        return await self._rank.handle(method, argument)


class RayLauncherFactory:
    """A `LauncherFactory` that starts an actor for each rank.

    Actors ask for GPUs but no CPUs, so that they start on a cluster that is busy with tasks.
    """

    def __init__(self, actor_options: Mapping[str, Any] | None) -> None:
        self._actor_options = dict(actor_options or {})
        self._is_retry = False

    def __call__(self, chosen_settings: dict[str, Any]) -> RemoteLauncher:
        settings = Settings(**chosen_settings)
        if not ray.is_initialized():
            ray.init()
        nodes = self._usable_nodes(settings)
        gpus = _count_gpus(settings, nodes)
        if gpus:
            placements = _spread_over_gpus(settings.ranks or gpus, gpus)
        else:
            placements = _spread_over_nodes(settings.ranks, nodes)

        actor_class = ray.remote(SpanmemRank)
        actors = []
        for placement in placements:
            options = {"num_cpus": 0} | placement | self._actor_options
            actors.append(actor_class.options(**options).remote())

        async def call(rank: int, method: RemoteMethod, argument: Any) -> Any:
            if not ray.is_initialized():
                raise ConnectionError("is out of reach, since Ray was shut down")
            try:
                return await actors[rank].handle.remote(method, argument)
            except ActorUnschedulableError as error:
                raise ConnectionError(f"could not be placed ({error})") from None
            except RayActorError:
                raise ConnectionError(DIED) from None

        def kill_actors() -> None:
            if ray.is_initialized():
                for actor in actors:
                    ray.kill(actor)

        chosen_settings = chosen_settings | {"device": "cuda" if gpus else "cpu"}
        return RemoteLauncher(["its Ray actor"] * len(actors), call, chosen_settings, kill_actors)

    def _usable_nodes(self, settings: Settings) -> list[_NodeInfo]:
        if self._is_retry:
            return _responsive_nodes(min(_DEAD_NODE_SECONDS, settings.startup_timeout))
        self._is_retry = True
        return _live_nodes()


def _count_gpus(settings: Settings, nodes: list[_NodeInfo]) -> int:
    """Return how many of the cluster's GPUs the ranks may use."""
    if settings.device == "cpu":
        return 0
    gpus = int(sum(node["Resources"].get("GPU", 0) for node in nodes))
    if settings.device == "cuda" and not gpus:
        raise DeviceUnusable("the Ray cluster has no GPU; add one, or choose device='cpu'")
    return gpus


def _spread_over_gpus(ranks: int, gpus: int) -> list[_ActorOptions]:
    ranks_on_gpu = math.ceil(ranks / gpus)
    fraction = math.floor(1e4 / ranks_on_gpu) / 1e4  # Ray counts in ten-thousandths
    return [{"num_gpus": fraction, "scheduling_strategy": "SPREAD"}] * ranks


def _spread_over_nodes(ranks: int | None, nodes: list[_NodeInfo]) -> list[_ActorOptions]:
    """Give each node a run of consecutive ranks. A head node that offers no CPU gets none."""
    nodes = [node for node in nodes if node["Resources"].get("CPU")] or nodes
    count = ranks or len(nodes)
    return [_on_node(nodes[rank * len(nodes) // count]) for rank in range(count)]


def _on_node(node: _NodeInfo) -> _ActorOptions:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}


def _live_nodes() -> list[_NodeInfo]:
    """Return the nodes that Ray believes to be alive, in order of address."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: node["NodeManagerAddress"])


def _responsive_nodes(timeout: float) -> list[_NodeInfo]:
    """Return the live nodes that run an empty task in time, or all of them if none does.

    Ray takes a while to notice a dead node, and until then it sends actors there.
    """
    deadline = time.monotonic() + timeout
    probe = ray.remote(num_cpus=0)(lambda: None)
    probes = {node["NodeID"]: probe.options(**_on_node(node)).remote() for node in _live_nodes()}

    def has_responded(node: _NodeInfo) -> bool:
        if node["NodeID"] not in probes:  # it has joined since
            return True
        with contextlib.suppress(RayError):
            ray.get(probes[node["NodeID"]], timeout=0)
            return True
        return False

    while not all(map(has_responded, _live_nodes())) and time.monotonic() < deadline:
        time.sleep(0.2)
    return list(filter(has_responded, _live_nodes())) or _live_nodes()
