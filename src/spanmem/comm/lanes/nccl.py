"""The lane through NCCL, between GPUs on different hosts."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes import nccl_library
from spanmem.comm.lanes.nccl_library import NcclCommunicator, NcclOperation
from spanmem.comm.lanes.nccl_rounds import NcclRoundScheduler, TransferId
from spanmem.comm.lanes.protocol import PinnedSource, filled_block
from spanmem.comm.transports.protocol import TransferChannel
from spanmem.config import Settings
from spanmem.device.gpu import Gpu
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent
from spanmem.threads import start_thread

_SLOWEST_BYTES_PER_SECOND = 20e6
_SPIN_SECONDS = 0.002
_MAX_SLEEP_SECONDS = 0.001
_POLL_SECONDS = 0.05


class _LaneStopped(Exception):
    """Ends the lane's thread while it is waiting for NCCL."""


@dataclass(frozen=True)
class _WaitingTransfer:
    operation: NcclOperation
    succeeded: Future[bool]


class NcclLane:
    """Moves device memory over one NCCL communicator, which ``members`` make at the first transfer.

    Both ends must issue transfers in the same order, so the first member, the *leader*, puts them
    into rounds. One thread makes all of NCCL's calls. After any error it aborts the communicator on
    all ranks, and what was under way, and all that follows, takes the next lane. The same happens
    once the leader has left the job, but the lane stays on offer until a transfer finds that out,
    so that statistics still name it.
    """

    name = "nccl"

    def __init__(
        self,
        comm: Communicator,
        gpu: Gpu,
        settings: Settings,
        members: list[int],
        peers: Collection[int],
    ) -> None:
        self._comm = comm
        self._gpu = gpu
        self._settings = settings
        self._peers = set(peers)
        self._leader = members[0]
        self._nccl_ranks = {rank: nccl_rank for nccl_rank, rank in enumerate(members)}

        self._stream = gpu.cupy.cuda.Stream(non_blocking=True)
        self._nccl = NcclCommunicator()
        self._rounds = NcclRoundScheduler(lambda rank, part: comm.post(rank, "nccl round", part))
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        """Work for the lane's thread."""

        self._lock = threading.Lock()
        self._waiting: dict[TransferId, _WaitingTransfer] = {}
        self._has_invited = False
        self._has_joined = False
        self._stopping = False
        self._broken = False
        self._unreported_error: Exception | None = None

        comm.handle("nccl ready", self._on_ready)
        comm.handle("nccl join", self._on_join)
        comm.handle("nccl round", self._on_round)
        comm.handle("nccl done", self._on_done)
        comm.handle("nccl stop", self._on_stop)
        comm.on_loss.append(self._on_loss)
        self._thread = start_thread("nccl", self._run)

    def reaches(self, peer: int) -> bool:
        return peer in self._peers and not self._broken

    def carries(self, source: PinnedSource, target_tier: Tier | None) -> bool:
        return source.tier is target_tier is Tier.DEVICE and source.copy.nbytes > 0

    def send(
        self, channel: TransferChannel, source: PinnedSource, target_tier: Tier | None
    ) -> bool:
        transfer = TransferId(sender=self._comm.rank, receiver=channel.peer, number=channel.number)
        succeeded = self._register(transfer, filled_block(source), channel.peer)
        channel.send(None)
        return self._await_both_ends(channel, succeeded)

    def receive(
        self, channel: TransferChannel, target: MemoryBlock | Extent, target_tier: Tier | None
    ) -> bool:
        assert isinstance(target, MemoryBlock)
        self._gpu.record(self._gpu.default_stream).synchronize()  # for the target's last user
        channel.receive()  # the sender has registered its end
        transfer = TransferId(sender=channel.peer, receiver=self._comm.rank, number=channel.number)
        succeeded = self._register(transfer, target, channel.peer)
        self._comm.post(self._leader, "nccl ready", transfer)
        return self._await_both_ends(channel, succeeded)

    def close(self) -> None:
        self._stop(tell_others=False)
        self._thread.join()

    def _register(self, transfer: TransferId, block: MemoryBlock, peer: int) -> Future[bool]:
        """Leave this end of a transfer for a round to issue, and return whether it will succeed."""
        operation = NcclOperation(
            is_send=transfer.receiver == peer,
            address=block.address,
            nbytes=block.nbytes,
            peer=self._nccl_ranks[peer],
        )
        succeeded = Future[bool]()
        with self._lock:
            if self._stopping:
                succeeded.set_result(False)
            else:
                self._waiting[transfer] = _WaitingTransfer(operation, succeeded)
        return succeeded

    def _await_both_ends(self, channel: TransferChannel, succeeded: Future[bool]) -> bool:
        """Return whether both ends succeeded, since a kernel that is aborted may send anything."""
        while not wait([succeeded], _POLL_SECONDS).done:
            if channel.aborted or self._comm.lost:
                self._stop(tell_others=True)
        channel.send(succeeded.result())
        both_succeeded = bool(channel.receive() and succeeded.result())
        if not both_succeeded:
            self._broken = True
        error, self._unreported_error = self._unreported_error, None
        if error and not self._comm.failure():
            logging.getLogger("spanmem").warning(
                "spanmem: NCCL failed on rank %d (%s), so payloads go through host memory; "
                "NCCL_DEBUG=WARN says more",
                self._comm.rank,
                error,
            )
        return both_succeeded

    def _stop(self, *, tell_others: bool, broken: bool = True) -> None:
        """Have the lane's thread abort NCCL. Unless ``broken``, the lane stays on offer."""
        with self._lock:
            was_stopping = self._stopping
            self._stopping = True
            self._broken |= broken
        self._tasks.put(lambda: None)  # wakes the thread
        if tell_others and not was_stopping:
            for rank in self._nccl_ranks:
                self._comm.post(rank, "nccl stop", broken)

    # The handlers of control messages, which must not block.

    def _on_ready(self, peer: int, transfer: TransferId) -> None:
        with self._lock:
            if not self._has_invited:
                self._has_invited = True
                self._tasks.put(self._invite_members)
        self._rounds.add(transfer)

    def _on_join(self, leader: int, unique_id: bytes) -> None:
        self._tasks.put(partial(self._join, unique_id))

    def _on_round(self, leader: int, transfers: list[TransferId]) -> None:
        self._tasks.put(partial(self._run_round, transfers))

    def _on_done(self, receiver: int, transfers: list[TransferId]) -> None:
        self._rounds.finish(transfers)

    def _on_stop(self, peer: int, broken: bool) -> None:
        self._stop(tell_others=False, broken=broken)

    def _on_loss(self, peer: int) -> None:
        if peer == self._leader or self._comm.lost:
            self._stop(tell_others=False, broken=bool(self._comm.lost))
        elif peer in self._nccl_ranks and not self._has_joined:
            self._stop(tell_others=True, broken=False)

    # The rest runs on the lane's thread.

    def _run(self) -> None:
        try:
            self._gpu.activate()
            while not self._stopping:
                task = self._tasks.get()
                task()
        except _LaneStopped:
            pass
        except Exception as error:
            self._unreported_error = error
            self._stop(tell_others=True)
        self._nccl.abort()
        try:
            self._stream.synchronize()
        finally:
            for waiting in self._waiting.values():
                waiting.succeeded.set_result(False)

    def _invite_members(self) -> None:
        unique_id = nccl_library.new_id()
        for rank in self._nccl_ranks:
            self._comm.post(rank, "nccl join", unique_id)
        self._rounds.start()

    def _join(self, unique_id: bytes) -> None:
        pause = self._pause_between_polls("connect", self._settings.startup_timeout)
        self._nccl.join(unique_id, self._nccl_ranks[self._comm.rank], len(self._nccl_ranks), pause)
        self._has_joined = True

    def _run_round(self, transfers: list[TransferId]) -> None:
        if self._stopping:
            return
        operations = [self._waiting[transfer].operation for transfer in transfers]
        nbytes = sum(operation.nbytes for operation in operations)
        timeout = self._settings.startup_timeout + nbytes / _SLOWEST_BYTES_PER_SECOND
        pause = self._pause_between_polls("finish a round", timeout)

        self._nccl.queue(operations, self._stream.ptr, pause)
        end = self._gpu.record(self._stream)
        while self._nccl.is_busy() or not end.done:
            pause()
        self._nccl.is_busy()  # raises if an error is what ended the kernel

        received = [transfer for transfer in transfers if transfer.receiver == self._comm.rank]
        if received:
            self._comm.post(self._leader, "nccl done", received)
        for transfer in transfers:
            self._waiting.pop(transfer).succeeded.set_result(True)

    def _pause_between_polls(self, what: str, timeout: float) -> Callable[[], None]:
        """Return a function that sleeps briefly, and raises once we stop or time runs out."""
        began = time.monotonic()

        def pause() -> None:
            if self._stopping:
                raise _LaneStopped
            elapsed = time.monotonic() - began
            if elapsed > timeout:
                raise TimeoutError(f"it did not {what} within {timeout:.0f} s")
            time.sleep(0 if elapsed < _SPIN_SECONDS else min(elapsed / 100, _MAX_SLEEP_SECONDS))

        return pause
