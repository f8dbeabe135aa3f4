"""The lane through NCCL, between GPUs on different hosts."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.lanes import nccl_library
from spanmem.comm.lanes.nccl_rounds import NcclRoundScheduler, Transfer
from spanmem.comm.lanes.protocol import PinnedSource, TransferChannel, finished_block
from spanmem.config import Settings
from spanmem.device.gpu import Gpu
from spanmem.memory.block import Block
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.disk import Extent

_SLOWEST_BYTES_A_SECOND = 20e6
_EAGER_SECONDS = 0.002
_POLL_SECONDS = 0.05


class _Stopped(Exception):
    pass


class NcclLane:
    """``members`` share one communicator, made at the first transfer. The first keeps the `NcclRoundScheduler`.

    One thread makes all of NCCL's calls. After any trouble it aborts the communicator on all ranks,
    and what was under way, and all that follows, takes the next lane. So it does once the first has
    left the job, but the lane stays on offer until that matters, so that statistics name it.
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
        self._comm, self._gpu, self._settings = comm, gpu, settings
        self._places = {rank: place for place, rank in enumerate(members)}
        self._leader, self._peers = members[0], set(peers)
        self._stream = gpu.cupy.cuda.Stream(non_blocking=True)
        self._nccl = nccl_library.NcclCommunicator()
        self._rounds = NcclRoundScheduler(lambda rank, part: comm.post(rank, "nccl round", part))
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting: dict[Transfer, tuple[nccl_library.NcclOperation, Future[bool]]] = {}
        self._convened = self._joined = self._stopping = self._broken = False
        self._trouble: Exception | None = None
        comm.handle("nccl ready", self._on_ready)
        comm.handle("nccl done", lambda _, transfers: self._rounds.finish(transfers))
        comm.handle("nccl join", lambda _, id: self._orders.put(partial(self._join, id)))
        comm.handle("nccl round", lambda _, part: self._orders.put(partial(self._play, part)))
        comm.handle("nccl stop", lambda _, broken: self._stop(tell=False, broken=broken))
        comm.on_loss.append(self._on_loss)
        self._thread = threading.Thread(target=self._run, name="spanmem-nccl", daemon=True)
        self._thread.start()

    def reaches(self, peer: int) -> bool:
        return peer in self._peers and not self._broken

    def carries(self, source: PinnedSource, goal: Tier | None) -> bool:
        return source.tier is goal is Tier.DEVICE and source.copy.nbytes > 0

    def send(self, talk: TransferChannel, source: PinnedSource, goal: Tier | None) -> bool:
        block = finished_block(source)
        outcome = self._enter((self._comm.rank, talk.peer, talk.number), block, talk.peer)
        talk.say(None)
        return self._settle(talk, outcome)

    def receive(self, talk: TransferChannel, target: Block | Extent, goal: Tier | None) -> bool:
        assert isinstance(target, Block)
        self._gpu.record(self._gpu.default_stream).synchronize()  # for the memory's last user
        talk.hear()
        transfer = talk.peer, self._comm.rank, talk.number
        outcome = self._enter(transfer, target, talk.peer)
        self._comm.post(self._leader, "nccl ready", transfer)
        return self._settle(talk, outcome)

    def close(self) -> None:
        self._stop(tell=False)
        self._thread.join()

    def _enter(self, transfer: Transfer, block: Block, peer: int) -> Future[bool]:
        outcome = Future[bool]()
        move = nccl_library.NcclOperation(
            transfer[1] == peer, block.address, block.nbytes, self._places[peer]
        )
        with self._lock:
            if self._stopping:
                outcome.set_result(False)
            else:
                self._waiting[transfer] = move, outcome
        return outcome

    def _settle(self, talk: TransferChannel, outcome: Future[bool]) -> bool:
        """Both ends must have finished, since a kernel that is aborted may send anything."""
        while not wait([outcome], _POLL_SECONDS).done:
            if talk.over or self._comm.lost:
                self._stop(tell=True)
        talk.say(outcome.result())
        whole = bool(talk.hear() and outcome.result())
        if not whole:
            self._broken = True
        trouble, self._trouble = self._trouble, None
        if trouble and not self._comm.failure():
            logging.getLogger("spanmem").warning(
                "spanmem: NCCL failed on rank %d (%s), so payloads go through host memory; "
                "NCCL_DEBUG=WARN says more",
                self._comm.rank,
                trouble,
            )
        return whole

    def _stop(self, *, tell: bool, broken: bool = True) -> None:
        with self._lock:
            news, self._stopping = not self._stopping, True
            self._broken |= broken
        self._orders.put(lambda: None)
        for rank in self._places if news and tell else ():
            self._comm.post(rank, "nccl stop", broken)

    def _on_loss(self, peer: int) -> None:
        if peer == self._leader or self._comm.lost:
            self._stop(tell=False, broken=bool(self._comm.lost))
        elif peer in self._places and not self._joined:
            self._stop(tell=True, broken=False)

    def _on_ready(self, peer: int, transfer: Transfer) -> None:
        with self._lock:
            if not self._convened:
                self._convened = True
                self._orders.put(self._convene)
        self._rounds.add(transfer)

    # The rest runs on the lane's thread.

    def _run(self) -> None:
        try:
            self._gpu.activate()
            while not self._stopping:
                self._orders.get()()
        except _Stopped:
            pass
        except Exception as error:
            self._trouble = error
            self._stop(tell=True)
        self._nccl.abort()
        try:
            self._stream.synchronize()
        finally:
            for _, outcome in self._waiting.values():
                outcome.set_result(False)

    def _convene(self) -> None:
        id = nccl_library.new_id()
        for rank in self._places:
            self._comm.post(rank, "nccl join", id)
        self._rounds.open()

    def _join(self, id: bytes) -> None:
        rest = self._resting("connect", self._settings.startup_timeout)
        self._nccl.join(id, self._places[self._comm.rank], len(self._places), rest)
        self._joined = True

    def _play(self, transfers: list[Transfer]) -> None:
        if self._stopping:
            return
        moves = [self._waiting[transfer][0] for transfer in transfers]
        seconds = sum(move.nbytes for move in moves) / _SLOWEST_BYTES_A_SECOND
        rest = self._resting("finish a round", self._settings.startup_timeout + seconds)
        self._nccl.queue(moves, self._stream.ptr, rest)
        end = self._gpu.record(self._stream)
        while self._nccl.is_busy() or not end.done:
            rest()
        self._nccl.is_busy()  # an error can end the kernel too
        if received := [transfer for transfer in transfers if transfer[1] == self._comm.rank]:
            self._comm.post(self._leader, "nccl done", received)
        for transfer in transfers:
            self._waiting.pop(transfer)[1].set_result(True)

    def _resting(self, what: str, patience: float) -> Callable[[], None]:
        began = time.monotonic()

        def rest() -> None:
            if self._stopping:
                raise _Stopped
            if (taken := time.monotonic() - began) > patience:
                raise TimeoutError(f"it did not {what} within {patience:.0f} s")
            time.sleep(0 if taken < _EAGER_SECONDS else min(taken / 100, 0.001))

        return rest
