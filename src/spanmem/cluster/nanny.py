"""The Dask nanny that starts, and restarts, a worker from its `WorkerConfig`."""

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
    """A nanny whose worker has a GPU and budgets. It can be mixed in before any other nanny."""

    def __init__(self, *args: Any, worker_config: WorkerConfig, **options: Any) -> None:
        super().__init__(*args, **options)
        if not (options.get("host") or options.get("interface")):
            # The worker would listen here anyway. Unless told, its web server takes every address.
            own_ip = get_ip(get_address_host(self.scheduler_addr))
            self.worker_kwargs["host"] = unparse_host_port(own_ip)
        self._factory = WorkerFactory(worker_config, self.Worker)
        self.Worker = self._factory

    def __setattr__(self, attribute: str, value: Any) -> None:
        # Dask makes its WorkerProcess and starts it in one step, with only this in between.
        if attribute == "process" and value is not None:
            on_a_gpu = self._factory.config.device is not None
            spawn_environment.set_environment_first(value, on_a_gpu)
        super().__setattr__(attribute, value)

    @property
    def awaits_a_worker(self) -> bool:
        """Whether the nanny has no worker, and one is on the way."""
        if self.status not in (Status.init, Status.starting, Status.running):
            return False
        return not (self.process and self.process.status == Status.running and self.is_alive())

    async def set_budgets(self, budgets: WorkerBudgets) -> None:
        """Change the worker's budgets, for now and after any restart."""
        if budgets != self._factory.config.budgets:
            self._factory.config = replace(self._factory.config, budgets=budgets)
            await self._send_budgets()

    async def instantiate(self) -> Any:
        """Start the worker, and pass on any change of budgets that came meanwhile."""
        budgets_at_start = self._factory.config.budgets
        status = await super().instantiate()
        if budgets_at_start != self._factory.config.budgets:
            await self._send_budgets()
        return status

    async def _send_budgets(self) -> None:
        budgets = self._factory.config.budgets
        # A worker that does not answer has ended, and the next starts with the new budgets.
        with contextlib.suppress(OSError, RuntimeError):
            if self.is_alive() and self.worker_address:
                worker = self.rpc(self.worker_address)
                await worker.spanmem_set_budgets(**asdict(budgets))


def choose_nanny_class(worker_class: Any) -> tuple[type[CUDANanny], dict[str, Any]]:
    """Return the nanny's class and its extra options.

    ``worker_class`` is None, a subclass of Worker or of Nanny, or the dotted name of one.
    """
    if worker_class is None:
        return CUDANanny, {}
    given = import_term(worker_class) if isinstance(worker_class, str) else worker_class
    if not (isinstance(given, type) and issubclass(given, Nanny | Worker)):
        raise TypeError(f"worker_class must be a subclass of Worker or Nanny, not {given!r}")
    if issubclass(given, Worker):
        return CUDANanny, {"worker_class": given}
    if given is Nanny:
        return CUDANanny, {}
    return type(given.__name__, (CUDANanny, given), {}), {}


def refuse_unknown_options(names: Iterable[str], *constructors: Any) -> None:
    """Raise for a name that neither the ``constructors`` nor Dask's nanny or worker take.

    Dask would pass a misspelt option on, and fail only in the worker's process.
    """
    dask_classes = (*Nanny.__mro__, *Worker.__mro__)
    functions = [*constructors, *(cls.__init__ for cls in dask_classes)]  # type: ignore[misc]
    known = {name for function in functions for name in inspect.signature(function).parameters}
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {similar[0]!r}?" if similar else " in spanmem or in Dask"
            raise TypeError(f"there is no option {name!r}{hint}")
