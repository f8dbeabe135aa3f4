"""One session: its operations, the kill that may end it, and what it leaves behind."""

import contextlib
import faulthandler
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import spanmem as sm
from benchmarks.soak import Fault, jobs, leaks, require
from benchmarks.soak.operations import Operation

PROMISED_SECONDS = 10
"""Within which the other ranks learn of a death."""


class Trial:
    """A call that takes over ``patience`` seconds is a hang: all stacks are printed, and it raises.

    ``folder`` is made, and gets the session's outputs, spill files and temporary files.
    """

    def __init__(self, folder: Path, label: str, patience: float, **settings: Any) -> None:
        self.folder, self._notes, self._patience = folder / "files", folder / "notes", patience
        for each in (self.folder, self._notes):
            each.mkdir(parents=True)
        self._ranks: list[psutil.Process] = []
        self._processes: set[psutil.Process] = set()
        self._shared: set[str] = set()
        os.environ["TMPDIR"] = str(self.folder)
        self._session = sm.Session(spill_dir=self.folder, **settings)
        self.size, self.device, self.label = self._session.size, self._session.device, label
        self._ranks = [psutil.Process(pid) for pid in self.run(jobs.enlist, self._notes)]

    def run(self, job: Callable[..., Any], *args: Any) -> list[Any]:
        with self._watching():
            return self._session.run(job, *args)

    def perform(self, operation: Operation) -> float:
        """Check its result, and give its seconds."""
        self.run(jobs.prepare, operation)
        results, seconds = zip(*self.run(jobs.perform, operation), strict=True)
        operation.check(list(results))
        self._require_no_files("output")
        shutil.rmtree(self.folder / "output", ignore_errors=True)
        return max(seconds)

    def kill(self, operation: Operation, victim: int, delay: float) -> float:
        """Gives how long the last survivor took to raise."""
        self.run(jobs.prepare, operation)
        self._take_stock()
        killed_at = []

        def strike() -> None:
            killed_at.append(time.monotonic())
            self._ranks[victim].kill()

        (timer := threading.Timer(delay, strike)).start()
        try:
            self.run(jobs.perform_until_failure, operation, self._notes)
        except sm.RankFailed as error:
            if not killed_at:
                raise
            require(error.rank == victim, f"the caller was told: {error}")
        finally:
            timer.cancel()
            timer.join()
        survivors = (rank for rank in range(self.size) if rank != victim)
        slowest = max(self._delay_of(rank, victim, killed_at[0]) for rank in survivors)
        operation.check_remains()
        return slowest

    def close(self) -> None:
        """End the session, and check that nothing is left of it."""
        self._take_stock()
        with self._watching():
            self._session.close()
        _, alive = psutil.wait_procs(self._processes, PROMISED_SECONDS)
        left = [process.pid for process in alive if _is_running(process)]
        require(not left, f"processes are left: {left}")
        shared = sorted(filter(os.path.exists, self._shared))
        require(not shared, f"shared memory is left: {shared}")
        self._require_no_files("output")
        shutil.rmtree(self.folder.parent)

    def abandon(self) -> None:
        """After a fault, remove what it left."""
        self._take_stock()
        self._kill_all()
        self._session.close()
        for path in self._shared:
            Path(path).unlink(missing_ok=True)

    def _delay_of(self, rank: int, victim: int, killed_at: float) -> float:
        path = self._notes / f"raised-{rank}"
        require(path.exists(), f"rank {rank} raised nothing in {PROMISED_SECONDS} s")
        note = json.loads(path.read_text())
        require(note["blamed"] == victim, f"rank {rank} raised this:\n{note['traceback']}")
        seconds = note["at"] - killed_at
        require(seconds <= PROMISED_SECONDS, f"rank {rank} raised only after {seconds:.1f} s")
        return seconds

    def _require_no_files(self, but: str) -> None:
        left = sorted({path.name for path in self.folder.iterdir()} - {but})
        require(not left, f"files are left: {left}")

    def _take_stock(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (rank, *rank.children(recursive=True)):
                    self._processes.add(process)
                    self._shared |= leaks.shared_memory_of(process)

    def _kill_all(self) -> None:
        for process in {*self._ranks, *self._processes}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        barked = threading.Event()

        def bark() -> None:
            barked.set()
            self._print_stacks()
            self._kill_all()

        (timer := threading.Timer(self._patience, bark)).start()
        # In case it is this process that hangs, and killing the ranks does not wake it.
        faulthandler.dump_traceback_later(2 * self._patience + 30, exit=True)
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            faulthandler.cancel_dump_traceback_later()
            if barked.is_set():
                raise Fault(f"a hang: no end after {self._patience:g} s") from None

    def _print_stacks(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGUSR1)
        time.sleep(1)
        print("The stacks of the caller:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback()
        for rank in range(len(self._ranks)):
            stacks = (self._notes / f"stacks-{rank}").read_text() or "none"
            print(f"The stacks of rank {rank}:\n{stacks}", file=sys.stderr, flush=True)


def _is_running(process: psutil.Process) -> bool:
    """An orphan that has died may wait for ever to be reaped, in a container."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
