"""A Dask worker that waits for its store on threads, so that its event loop never does."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import Worker
from distributed.metrics import context_meter
from distributed.protocol import Serialized
from distributed.utils import DequeHandler
from distributed.worker_state_machine import ExecuteFailureEvent, StateMachineEvent

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.cluster.worker.spilling.admission import PATIENCE_SECONDS
from spanmem.cluster.worker.store import ResultStore, sending

_GATE_SECONDS = 0.005


class SpillingWorker(Worker):
    """Its ``data`` must be a `ResultStore`. It can be mixed in before any other subclass of Worker."""

    data: ResultStore  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Apart, so that tasks which wait for memory cannot keep a transfer from ending.
        self._admitting = ThreadPoolExecutor(self.state.nthreads, "spanmem-admit")
        self._shipping = ThreadPoolExecutor(4, "spanmem-ship")
        self._digested: dict[tuple[str, str], float] = {}
        self._pinned: dict[object, list[StoredResult]] = {}  # for each task under way
        self.data.evictor.outlook.state = self.state
        self.data.evictor.turns.seceded = lambda: [t.key for t in tuple(self.state.long_running)]
        self.data.host_is_short = self._is_past_target

    async def execute(self, key: Any, *, stimulus_id: str) -> StateMachineEvent:
        store, task = self.data, self.state.tasks[key]
        keys = [given.key for given in task.dependencies]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._should_wait(keys) and time.monotonic() < deadline:
            await asyncio.sleep(_GATE_SECONDS)
        this, run_id = asyncio.current_task(), task.run_id
        assert this is not None
        store.evictor.turns.begin()
        inputs = store.pin(keys, this)
        self._pinned[this] = list(inputs.values())
        this.add_done_callback(self._end_turn)  # runs after Dask's own, which stores the result
        if store.evictor.moved:
            store.wake()
        if not store.spiller.is_ready(inputs.values()):
            try:
                with context_meter.meter("spill-wait"):
                    work = store.spiller.admit, inputs, this
                    await self.loop.run_in_executor(self._admitting, *work)
            except Exception as error:
                return ExecuteFailureEvent.from_exception(
                    error, key=key, run_id=run_id, stimulus_id=stimulus_id
                )
        return await super().execute(key, stimulus_id=stimulus_id)

    async def get_data(
        self,
        comm: Any,
        keys: Collection[str],
        who: str | None = None,
        serializers: list[str] | None = None,
    ) -> Any:
        store = self.data
        from_device = bool(who) and not serializers and comm.peer_address.startswith("ucx")

        async def prepare(key: Hashable, result: StoredResult) -> Any:
            work = store.outgoing, key, result, bool(who), from_device
            try:
                return await self.loop.run_in_executor(self._shipping, *work)
            except Exception as error:  # raised at the receiver, as Dask's own are
                return Serialized(
                    {"serializer": "error"}, [f"cannot send {key!r}: {error!r}".encode()]
                )

        store.evictor.turns.begin()
        sending.set(True)
        try:
            return await super().get_data(_PreparingComm(comm, prepare), keys, who, serializers)
        finally:
            sending.set(False)
            store.evictor.turns.end()

    async def get_metrics(self) -> dict[str, Any]:
        totals = self.data.cumulative_metrics
        for name, total in totals.items():
            if more := total - self._digested.get(name, 0):
                self.digest_metric(("memory-monitor", *name), more)
        self._digested = totals
        return await super().get_metrics()

    def get_logs(self, *args: Any, **kwargs: Any) -> Any:
        """Dask reads its lines with no lock, and fails if a spilling thread adds one meanwhile."""
        with contextlib.ExitStack() as locks:
            for handler in logging.getLogger("distributed.worker").handlers:
                if isinstance(handler, DequeHandler) and handler.lock:
                    locks.enter_context(handler.lock)
            return super().get_logs(*args, **kwargs)  # type: ignore[no-untyped-call]

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().close(*args, **kwargs)
        finally:
            self.data.close()
            for threads in (self._admitting, self._shipping):
                threads.shutdown(wait=False, cancel_futures=True)

    def _should_wait(self, keys: list[Any]) -> bool:
        turns = self.data.evictor.turns
        if turns.waiting:
            return True
        others = (result for pinned in self._pinned.values() for result in pinned)
        return turns.running > 0 and bool(self._pinned) and self.data.would_crowd(keys, others)

    def _end_turn(self, task: object) -> None:
        for result in self._pinned.pop(task):
            result.pins.discard(task)
        if self.data.spiller.is_over():
            self.data.wake()
        self.data.evictor.turns.end()

    def _is_past_target(self) -> bool:
        dasks = self.memory_manager
        share = dasks.memory_target_fraction or dasks.memory_spill_fraction
        if not (share and dasks.memory_limit):
            return False
        return bool(self.monitor.get_process_memory() > share * dasks.memory_limit)


class _PreparingComm:
    """A connection that, once Dask has agreed to send some results, first gets them ready."""

    def __init__(self, comm: Any, prepare: Callable[[Hashable, StoredResult], Any]) -> None:
        self._comm, self._prepare = comm, prepare

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: dict[str, Any], **options: Any) -> Any:
        sending.set(False)
        for key, wrapped in message["data"].items():
            if isinstance(wrapped.data, StoredResult):
                wrapped.data = await self._prepare(key, wrapped.data)
        return await self._comm.write(message, **options)
