"""A Dask nanny whose worker follows a plan."""

import contextlib
import difflib
import inspect
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from distributed import Nanny, Status, Worker
from distributed.comm import get_address_host, unparse_host_port
from distributed.utils import get_ip, import_term

from spanmem.cluster import spawn_environment
from spanmem.cluster.worker.config import WorkerBudgets, WorkerConfig
from spanmem.cluster.worker.startup import WorkerFactory


class CUDANanny(Nanny):
    """It can be mixed in before any other subclass of Nanny."""

    def __init__(self, *args: Any, plan: WorkerConfig, **options: Any) -> None:
        super().__init__(*args, **options)
        if not (options.get("host") or options.get("interface")):
            # Where the worker would listen anyway. Untold, its web server takes every address.
            self.worker_kwargs["host"] = unparse_host_port(
                get_ip(get_address_host(self.scheduler_addr))
            )
        self._starter = WorkerFactory(plan, self.Worker)
        self.Worker = self._starter

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "process" and value is not None:
            spawn_environment.set_environment_first(
                value, on_a_gpu=self._starter.plan.card is not None
            )
        super().__setattr__(attribute, value)

    @property
    def awaits_a_worker(self) -> bool:
        """Whether it has no worker, and one is on the way."""
        if self.status not in (Status.init, Status.starting, Status.running):
            return False
        return not (self.process and self.process.status == Status.running and self.is_alive())

    async def reshare(self, share: WorkerBudgets) -> None:
        """Change the worker's part of the machine, for now and after any restart."""
        if share != self._starter.plan.share:
            self._starter.plan = replace(self._starter.plan, share=share)
            await self._tell_the_share()

    async def instantiate(self) -> Any:
        share = self._starter.plan.share
        status = await super().instantiate()
        if share != self._starter.plan.share:
            await self._tell_the_share()
        return status

    async def _tell_the_share(self) -> None:
        share = self._starter.plan.share
        # A worker that does not answer has ended, and the next starts with the new plan.
        with contextlib.suppress(OSError, RuntimeError):
            if self.is_alive() and self.worker_address:
                worker = self.rpc(self.worker_address)
                await worker.spanmem_reshare(**asdict(share))


def classes_for(worker_class: Any) -> tuple[type[CUDANanny], dict[str, Any]]:
    """The nanny's class and its options, for a subclass of Worker or Nanny, or the name of one."""
    if worker_class is None:
        return CUDANanny, {}
    found = import_term(worker_class) if isinstance(worker_class, str) else worker_class
    if not (isinstance(found, type) and issubclass(found, Nanny | Worker)):
        raise TypeError(f"worker_class must be a subclass of Worker or Nanny, not {found!r}")
    if issubclass(found, Worker):
        return CUDANanny, {"worker_class": found}
    return CUDANanny if found is Nanny else type(found.__name__, (CUDANanny, found), {}), {}


def refuse_unknown(names: Iterable[str], *takers: Any) -> None:
    """Dask would pass a misspelt option on, and fail only in the worker's process."""
    functions = [*takers, *(c.__init__ for c in (*Nanny.__mro__, *Worker.__mro__))]  # type: ignore[misc]
    known = {name for function in functions for name in inspect.signature(function).parameters}
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else " in spanmem or in Dask"
            raise TypeError(f"there is no option {name!r}{hint}")
