"""What a tensor and a key-value store share: calls, their order, and training."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from spanmem.context import Context
from spanmem.store.call import Call
from spanmem.store.dtypes import Form, from_torch
from spanmem.store.exchange import Route
from spanmem.store.repeats import Owners, Repeats
from spanmem.store.rows import Rows
from spanmem.store.sources import Edit, Source
from spanmem.store.step import Step
from spanmem.store.update import Rule, scratch_bytes, update

ROWS = "rows"
"""The column of the rows themselves. Any others hold an optimizer's state."""

Maker = Callable[[Step, int, int], Rows]
"""Gives new rows for a count of ids."""
Splitter = Callable[[Any, Any, int], Iterable[tuple[Any, Any]]]
"""Cuts ids and gradients into so many parts, with equal ids in the same part on all ranks."""


class Column(Protocol):
    @property
    def form(self) -> Form: ...

    @property
    def shard(self) -> Source:
        """This rank's rows."""


class Store(ABC):
    """Calls on one take turns, on threads and on streams alike. All ranks make one together."""

    columns: Mapping[str, Column]
    owners: Owners
    length: int
    """As `Repeats` takes it."""

    def __init__(self, ctx: Context, kind: str) -> None:
        self.ctx, self.memory, self.gpu = ctx, ctx._manager, ctx._manager.gpu
        self.kind, self.label = kind, f"the {kind} of call {ctx._team.calls}"
        self.notes: dict[str, Any] = {}
        self.claimed: set[str] = set()
        """The states that an optimizer has taken since they were made or loaded."""
        self.lock = threading.RLock()
        self.closed, self.writers, self._pid = False, 0, os.getpid()
        self._last_stream: int | None = None
        self._done = self.gpu and self.gpu.record(self.gpu.home)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError(f"this {self.kind} is closed")

    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Tells a process that is forked meanwhile not to trust its copy. Needs the lock."""
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def follow(self, stream: int) -> None:
        """Put a stream behind the last call. Needs the lock, as does `mark`."""
        if stream != self._last_stream or stream == 2:  # each thread has a stream 2 of its own
            assert self.gpu and self._done
            self.gpu.cupy.cuda.runtime.streamWaitEvent(stream, self._done.ptr)

    def mark(self, stream: int) -> None:
        assert self.gpu and self._done
        self.gpu.cupy.cuda.runtime.eventRecord(self._done.ptr, stream)
        self._last_stream = stream

    def wait(self) -> None:
        if self._done:
            self._done.synchronize()

    def stamp(self) -> int:
        """Grows whenever this rank may have changed rows."""
        return 0

    def close(self) -> None:
        if self.is_forked():
            self.closed = True
            return
        with self.lock:
            self.let_go()
            self.closed, self.columns = True, {}
        self.memory.collect()

    def train(self, ids: Any, grads: Any, rule: Rule, split: Splitter) -> None:
        """All ranks call this together. Each row is updated once, with all that they bring it."""
        with Call(self, f"step({rule.method.name})", (ids, grads)) as call:
            with call.agreeing():
                self.check_open()
                call.count = len(ids)
            columns = [self.columns[name] if name else None for name in (ROWS, *rule.states)]
            width = self.columns[ROWS].form.for_sums().nbytes
            in_place = self.ctx.size == 1 and all(c.shard.direct for c in columns if c)
            parts = -(-call.total * (16 + width // (64 if in_place else 1)) // call.room)
            for some_ids, some_grads in split(ids, grads, parts) if parts > 1 else [(ids, grads)]:
                with call.step.inner() as step:
                    self._train(step, some_ids, some_grads, columns, rule)
            self.finish_writing(call)

    def _train(
        self, step: Step, given_ids: Any, given: Any, columns: list[Column | None], rule: Rule
    ) -> None:
        """Takes contiguous tensors on the device, the ids as int64."""
        count, ids, weights = len(given_ids), given_ids.data_ptr(), self.columns[ROWS].form
        form = weights.of(from_torch(given.dtype))
        grads = Rows(given.data_ptr(), form.nbytes, 0, count)
        if self.ctx.size > 1:
            route = Route(self.ctx, step, Repeats(step, count, ids, self.length), self.owners)
            (grads,) = route.send(route.summed(grads, form))
            count, ids, form = route.count, route.ids, form.for_sums()
        step.expect(scratch_bytes(count, weights))
        repeats = self.locate(step, count, ids)
        edits = [Edit(step, c.shard, repeats, c.form.nbytes) if c else None for c in columns]
        rows, *states = [edit.rows if edit else None for edit in edits]
        assert rows is not None
        update(step, repeats, (grads, form), (rows, weights), states, rule)
        for edit in filter(None, edits):
            edit.finish()

    def take_state(self, name: str, form: Form) -> None:
        """Make a state unless it is there, as a checkpoint does. All ranks call this together."""
        if name not in self.columns or self.columns[name].form != form:
            self.add_state(name, form)
        self.claimed.discard(name)

    def claim_states(self, forms: Mapping[str, Form]) -> None:
        """For a new optimizer, which goes on from a checkpoint but not from another optimizer."""
        for name, form in forms.items():
            if name in self.claimed:
                self.zero_state(name)
            self.take_state(name, form)
            self.claimed.add(name)

    @abstractmethod
    def let_go(self) -> None:
        """Of whatever it holds beside its columns, as it closes."""

    @abstractmethod
    def finish_writing(self, call: Call) -> None:
        """On return, whoever reads sees what this collective call wrote."""

    @abstractmethod
    def locate(self, step: Step, count: int, ids: int) -> Repeats:
        """The rows in this rank's shards for ids that it owns."""

    @abstractmethod
    def add_state(self, name: str, form: Form) -> None:
        """All ranks call this together. It starts as zeros."""

    @abstractmethod
    def zero_state(self, name: str) -> None: ...
