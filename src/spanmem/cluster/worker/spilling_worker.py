"""A Dask worker that waits for its store on threads, so that its event loop never does."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any

from distributed import Worker
from distributed.metrics import context_meter
from distributed.protocol import Serialized
from distributed.utils import DequeHandler
from distributed.worker_state_machine import ExecuteFailureEvent, StateMachineEvent

from spanmem.cluster.worker.results.result import StoredResult
from spanmem.cluster.worker.spilling.admission import MAX_WAIT_SECONDS
from spanmem.cluster.worker.store import ResultStore, sending
from spanmem.threads import ThreadPool

_POLL_SECONDS = 0.005
_SEND_THREADS = 4


class SpillingWorker(Worker):
    """A worker whose ``data`` is a `ResultStore`. It can be mixed in before any other worker.

    Dask reads its store on the event loop, both to run a task and to send a result. This class
    first does the slow part of each on a thread.
    """

    data: ResultStore  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Two pools, so that tasks which wait for memory cannot keep a transfer from ending.
        self._admit_pool = ThreadPool("admit", self.state.nthreads)
        self._send_pool = ThreadPool("serialise", _SEND_THREADS)
        self._reported_metrics: dict[tuple[str, str], float] = {}
        self._inputs_in_use: dict[object, list[StoredResult]] = {}  # for each task under way

        self._admission = self.data.evictor.admission
        self._admission.seceded_keys = self._seceded_keys
        self.data.evictor.policy.state = self.state
        self.data.host_is_short = self._is_past_memory_target

    async def execute(self, key: Any, *, stimulus_id: str) -> StateMachineEvent:
        """Run a task, once there is room for it and its inputs are live."""
        store = self.data
        task = self.state.tasks[key]
        input_keys = [dependency.key for dependency in task.dependencies]
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while self._should_wait(input_keys) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

        run_id = task.run_id
        execution = asyncio.current_task()
        assert execution is not None
        self._admission.begin()
        inputs = store.mark_in_use(input_keys, execution)
        self._inputs_in_use[execution] = list(inputs.values())
        # This runs after Dask's own callback, which stores the result.
        execution.add_done_callback(self._on_task_done)
        if store.evictor.maybe_spilled:
            store.wake()  # to prefetch for the tasks after this one

        if not store.spiller.can_start_at_once(inputs.values()):
            try:
                with context_meter.meter("spill-wait"):
                    await self.loop.run_in_executor(
                        self._admit_pool, store.spiller.admit, inputs, execution
                    )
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
        """Send results to the worker ``who``, or to a client, from whatever tier they lie in."""
        for_a_worker = bool(who)
        from_device = for_a_worker and not serializers and comm.peer_address.startswith("ucx")

        async def prepare(key: Hashable, result: StoredResult) -> Any:
            arguments = key, result, for_a_worker, from_device
            try:
                return await self.loop.run_in_executor(
                    self._send_pool, self.data.prepare_to_send, *arguments
                )
            except Exception as error:  # to be raised at the receiver, as Dask's own are
                message = f"cannot send {key!r}: {error!r}"
                return Serialized({"serializer": "error"}, [message.encode()])

        self._admission.begin()
        sending.set(True)
        try:
            return await super().get_data(_PreparingComm(comm, prepare), keys, who, serializers)
        finally:
            sending.set(False)
            self._admission.end()

    async def get_metrics(self) -> dict[str, Any]:
        """Add the spills since the last heartbeat to Dask's metrics, and return those."""
        totals = self.data.cumulative_metrics
        for name, total in totals.items():
            increase = total - self._reported_metrics.get(name, 0)
            if increase:
                self.digest_metric(("memory-monitor", *name), increase)
        self._reported_metrics = totals
        return await super().get_metrics()

    def get_logs(self, *args: Any, **kwargs: Any) -> Any:
        """Read the log under its lock. Dask takes none, and fails if a thread logs meanwhile."""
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
            for pool in (self._admit_pool, self._send_pool):
                pool.shutdown(wait=False, cancel_futures=True)

    def _should_wait(self, input_keys: list[Any]) -> bool:
        """Return whether a task should let the running ones finish before it starts."""
        if self._admission.waiting:
            return True
        if self._admission.running <= 0 or not self._inputs_in_use:
            return False
        in_use = (result for inputs in self._inputs_in_use.values() for result in inputs)
        return self.data.would_crowd(input_keys, in_use)

    def _on_task_done(self, execution: object) -> None:
        for result in self._inputs_in_use.pop(execution):
            result.users.discard(execution)
        if self.data.spiller.needs_spilling():
            self.data.wake()
        self._admission.end()

    def _seceded_keys(self) -> list[Any]:
        return [task.key for task in tuple(self.state.long_running)]

    def _is_past_memory_target(self) -> bool:
        manager = self.memory_manager  # Dask's own
        fraction = manager.memory_target_fraction or manager.memory_spill_fraction
        if not (fraction and manager.memory_limit):
            return False
        return bool(self.monitor.get_process_memory() > fraction * manager.memory_limit)


class _PreparingComm:
    """Wraps a connection, to prepare each `StoredResult` in a reply just before it is written.

    By then Dask has agreed to send those results, so no work is wasted on a "busy" reply.
    """

    def __init__(self, comm: Any, prepare: Callable[[Hashable, StoredResult], Any]) -> None:
        self._comm = comm
        self._prepare = prepare

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: dict[str, Any], **options: Any) -> Any:
        sending.set(False)
        for key, wrapped in message["data"].items():
            if isinstance(wrapped.data, StoredResult):
                wrapped.data = await self._prepare(key, wrapped.data)
        return await self._comm.write(message, **options)
