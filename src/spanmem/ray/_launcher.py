"""Starts a session's ranks as actors, and asks them questions."""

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
from spanmem.launch.launchers.remote import HostedRank, RemoteLauncher
from spanmem.launch.ranks.server import make_dedicated_runtime
from spanmem.launch.rendezvous.bootstrap import EngineResources

_Node = dict[str, Any]
_LOSS_SECONDS = 60.0


class SpanmemRank:
    """The actor, by the name that Ray shows."""

    _lodger: HostedRank | None = None

    async def answer(self, question: str, argument: Any) -> Any:
        if self._lodger is None:
            os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")  # jobs have a thread
            site = EngineResources(
                address=ray.util.get_node_ip_address(), make_runtime=make_dedicated_runtime
            )
            self._lodger = HostedRank(site, guest=False)
        return await self._lodger.answer(question, argument)


class RayLauncherFactory:
    """Actors ask for GPUs but no CPUs, so that they start on a cluster that is busy with tasks."""

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options, self._again = dict(options or {}), False

    def __call__(self, chosen: dict[str, Any]) -> RemoteLauncher:
        settings = Settings(**chosen)
        if not ray.is_initialized():
            ray.init()
        nodes = (
            _answering(min(_LOSS_SECONDS, settings.startup_timeout)) if self._again else _alive()
        )
        self._again = True
        gpus = int(sum(node["Resources"].get("GPU", 0) for node in nodes))
        gpus = 0 if settings.device == "cpu" else gpus
        if settings.device == "cuda" and not gpus:
            raise DeviceUnusable("the Ray cluster has no GPU; add one, or choose device='cpu'")
        ranks = settings.ranks
        places = _on_gpus(ranks or gpus, gpus) if gpus else _on_nodes(ranks, nodes)
        kind = ray.remote(SpanmemRank)
        actors = [kind.options(**{"num_cpus": 0} | p | self._options).remote() for p in places]

        async def ask(rank: int, question: str, argument: Any) -> Any:
            if not ray.is_initialized():
                raise ConnectionError("is out of reach, since Ray was shut down")
            try:
                return await actors[rank].answer.remote(question, argument)
            except ActorUnschedulableError as error:
                raise ConnectionError(f"could not be placed ({error})") from None
            except RayActorError:
                raise ConnectionError(DIED) from None

        def release() -> None:
            for actor in actors if ray.is_initialized() else ():
                ray.kill(actor)

        chosen = chosen | {"device": "cuda" if gpus else "cpu"}
        return RemoteLauncher(["its Ray actor"] * len(actors), ask, chosen, release)


def _on_gpus(ranks: int, gpus: int) -> list[dict[str, Any]]:
    share = math.floor(1e4 / math.ceil(ranks / gpus)) / 1e4  # Ray counts in ten-thousandths
    return [{"num_gpus": share, "scheduling_strategy": "SPREAD"}] * ranks


def _on_nodes(ranks: int | None, nodes: list[_Node]) -> list[dict[str, Any]]:
    """Each node gets a run of ranks. A head that offers no CPU gets none."""
    nodes = [node for node in nodes if node["Resources"].get("CPU")] or nodes
    count = ranks or len(nodes)
    return [_on(nodes[rank * len(nodes) // count]) for rank in range(count)]


def _on(node: _Node) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}


def _alive() -> list[_Node]:
    return sorted((n for n in ray.nodes() if n["Alive"]), key=lambda n: n["NodeManagerAddress"])


def _answering(patience: float) -> list[_Node]:
    """Ray takes a while to notice a dead node, and until then sends actors to it."""
    deadline, probe = time.monotonic() + patience, ray.remote(num_cpus=0)(lambda: None)
    asked = {node["NodeID"]: probe.options(**_on(node)).remote() for node in _alive()}

    def has_answered(node: _Node) -> bool:
        with contextlib.suppress(RayError):
            return node["NodeID"] not in asked or not ray.get(asked[node["NodeID"]], timeout=0)
        return False

    while not all(map(has_answered, _alive())) and time.monotonic() < deadline:
        time.sleep(0.2)
    return list(filter(has_answered, _alive())) or _alive()
