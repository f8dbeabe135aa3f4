"""A Dask worker that waits for its store on threads, so that its event loop never does."""

import asyncio
import time
from collections.abc import Callable, Collection, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import Worker
from distributed.metrics import context_meter
from distributed.protocol import Serialized
from distributed.worker_state_machine import ExecuteFailureEvent, StateMachineEvent, TaskState

from spanmem.worker.evictor import logger
from spanmem.worker.result import Result
from spanmem.worker.store import Store, sending
from spanmem.worker.turns import PATIENCE_SECONDS

_GATE_SECONDS = 0.005


class SpillingWorker(Worker):
    """Its ``data`` must be a `Store`. It can be mixed in before any other subclass of Worker."""

    data: Store  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Apart, so that tasks which wait for memory cannot keep a transfer from ending.
        self._admitting = ThreadPoolExecutor(self.state.nthreads, "spanmem-admit")
        self._shipping = ThreadPoolExecutor(4, "spanmem-ship")
        self._digested: dict[tuple[str, str], float] = {}
        self._started = 0
        self._alone: set[TaskState] = set()
        self._one_at_a_time = asyncio.Lock()
        self.data.evictor.outlook.state = self.state
        self.data.evictor.turns.seceded = lambda: len(self.state.long_running)
        self.data.host_is_short = self._is_past_target

    async def execute(self, key: Any, *, stimulus_id: str) -> StateMachineEvent:
        """Tasks may each hold part of what they need. One that fails then runs again, alone."""
        task, turns = self.state.tasks[key], self.data.evictor.turns
        await _until(
            lambda: not (turns.waiting or any(t.state == "executing" for t in self._alone))
        )
        turn, company = _Turn(self.data, task), turns.running > 1
        number = self._started = self._started + 1
        outcome = await self._attempt(turn, stimulus_id)
        if _is_out_of_memory(outcome) and (company or number != self._started):
            turn.end()
            self._alone.add(task)
            try:
                async with self._one_at_a_time:
                    await _until(lambda: turns.running <= 0)
                    if task.state == "executing":
                        logger.warning("Running %r again, with the memory to itself", key)
                        outcome = await self._attempt(_Turn(self.data, task), stimulus_id)
            finally:
                self._alone.discard(task)
        return outcome

    async def _attempt(self, turn: "_Turn", stimulus_id: str) -> StateMachineEvent:
        store, key, run_id = self.data, turn.task.key, turn.task.run_id
        if store.evictor.moved:
            store.wake()
        if not store.spiller.is_ready(turn.inputs.values()):
            try:
                with context_meter.meter("spill-wait"):
                    work = store.spiller.admit, {**turn.inputs}, turn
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

        async def prepare(key: Hashable, result: Result) -> Any:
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
            return await super().get_data(_Preparing(comm, prepare), keys, who, serializers)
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

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().close(*args, **kwargs)
        finally:
            self.data.close()
            for threads in (self._admitting, self._shipping):
                threads.shutdown(wait=False, cancel_futures=True)

    def _is_past_target(self) -> bool:
        dasks = self.memory_manager
        share = dasks.memory_target_fraction or dasks.memory_spill_fraction
        if not (share and dasks.memory_limit):
            return False
        return bool(self.monitor.get_process_memory() > share * dasks.memory_limit)


class _Turn:
    """Pins a task's inputs until `end`, which comes at the latest once its result is stored."""

    def __init__(self, store: Store, task: TaskState) -> None:
        self._store: Store | None = store
        self.task = task
        store.evictor.turns.begin()
        self.inputs = store.pin((given.key for given in task.dependencies), self)
        this = asyncio.current_task()
        assert this is not None
        this.add_done_callback(self.end)  # runs after Dask's own

    def end(self, _: object = None) -> None:
        store, self._store = self._store, None
        if store is not None:
            for result in self.inputs.values():
                result.pins.discard(self)
            self.inputs.clear()
            if store.spiller.is_over():
                store.wake()
            store.evictor.turns.end()


async def _until(condition: Callable[[], bool]) -> None:
    """Gives up in the end, because tasks may be waiting for each other."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_GATE_SECONDS)


def _is_out_of_memory(outcome: StateMachineEvent) -> bool:
    failed = isinstance(outcome, ExecuteFailureEvent) and outcome.exception_text
    return bool(failed and failed.startswith(("OutOfMemory", "MemoryError")))


class _Preparing:
    """A connection that, once Dask has agreed to send some results, first gets them ready."""

    def __init__(self, comm: Any, prepare: Callable[[Hashable, Result], Any]) -> None:
        self._comm, self._prepare = comm, prepare

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: dict[str, Any], **options: Any) -> Any:
        sending.set(False)
        for key, wrapped in message["data"].items():
            if isinstance(wrapped.data, Result):
                wrapped.data = await self._prepare(key, wrapped.data)
        return await self._comm.write(message, **options)
