"""The processes of ``spanmem run``: starting, watching and stopping them."""

import os
import queue
import resource
import signal
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import psutil

from spanmem.device import libc
from spanmem.device.numa import NumaBinding
from spanmem.launch.launchers.interface import describe_exit_code
from spanmem.launch.launchers.script_output import OutputPipe, relay_output

FAILURE_GRACE_SECONDS = 10.0
SIGNAL_GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class ScriptSpec:
    command: list[str]
    environment: dict[str, str]
    binding: NumaBinding


class ScriptProcesses:
    """Make it on the main thread, while there is no other. No rank is left after `close`."""

    def __init__(self, ranks: list[ScriptSpec], *, tag_output: bool, warn_unbound: bool) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._running = set(range(len(ranks)))
        self._exits: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN discards statuses
        while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(null, True)  # else a pipe would take a closed stream's number
        os.close(null)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 2 * len(ranks), hard), hard))
        try:
            for number, rank in enumerate(ranks):
                self._children.append(_spawn(number, rank, tag_output, warn_unbound))
        except BaseException:
            self._kill()
            raise
        # Our own lines are relayed too, so that they split no other and never wait for a reader.
        source, sink = os.pipe()
        self._notices = os.fdopen(sink, "wb", buffering=0)
        self._streams = streams = [OutputPipe(os.fdopen(source, "rb"), 2)]
        for number, child in enumerate(self._children):
            threading.Thread(target=self._watch, args=(number,), daemon=True).start()
            pipes = enumerate((child.stdout, child.stderr), start=1)
            streams += [
                OutputPipe(pipe, target, b"[%d] " % number) for target, pipe in pipes if pipe
            ]
        self._relay = threading.Thread(target=relay_output, args=(streams,), daemon=True)
        self._relay.start()

    def wait(self) -> int:
        """The exit status of the first rank to fail, as a shell gives it, or else 0."""
        status = 0
        while self._running and not status:
            status = self._next_exit(None)
        self._allow(FAILURE_GRACE_SECONDS)
        self.close(patience=None)
        for error in (stream.error for stream in self._streams):
            if error and not isinstance(error, BrokenPipeError):
                with suppress(OSError):
                    os.write(2, f"spanmem: some output is lost: {error.strerror}\n".encode())
                return status or 1
        return status

    def pass_on(self, number: int) -> None:
        """Send the ranks a signal, and give them a moment to end."""
        for rank in self._running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._children[rank].pid, number)
        self._allow(SIGNAL_GRACE_SECONDS, quietly=True)

    def close(self, patience: float | None = 1.0) -> None:
        """``patience`` is how many seconds the reader of our output has to take the rest."""
        self._kill()
        self._notices.close()
        self._relay.join(patience)

    def _watch(self, rank: int) -> None:
        with suppress(ChildProcessError):
            # WNOWAIT keeps the id from being used again before `_kill` has sent to its group.
            end = os.waitid(os.P_PID, self._children[rank].pid, os.WEXITED | os.WNOWAIT)
            assert end is not None
            self._exits.put((rank, end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)))

    def _next_exit(self, timeout: float | None, quietly: bool = False) -> int:
        rank, code = self._exits.get(timeout=timeout)
        self._running.discard(rank)
        if code and not quietly:
            self._say(f"rank {rank} {describe_exit_code(code)}")
        return code if code >= 0 else 128 - code

    def _allow(self, seconds: float, quietly: bool = False) -> None:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while self._running:
                self._next_exit(max(deadline - time.monotonic(), 0), quietly)
        while self._running:
            self._say(f"killing rank {self._running.pop()}, still there after {seconds:g} s")

    def _say(self, text: str) -> None:
        self._notices.write(f"spanmem: {text}\n".encode())

    def _kill(self) -> None:
        offspring = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            offspring[process.info["ppid"]].append(process.pid)
        family = [child.pid for child in self._children if child.returncode is None]
        for pid in family:
            family += offspring.pop(pid, [])  # some may lead groups of their own
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
        for child in self._children:
            child.wait()


def _spawn(
    number: int, rank: ScriptSpec, piped: bool, warn_unbound: bool
) -> subprocess.Popen[bytes]:
    launcher = os.getpid()

    def prepare() -> None:
        libc.die_with_parent()
        if os.getppid() != launcher:
            os._exit(1)
        if (refused := " or ".join(rank.binding.apply())) and warn_unbound:
            with suppress(OSError):
                os.write(2, f"spanmem: rank {number} could not be bound to {refused}\n".encode())

    return subprocess.Popen(
        rank.command,
        env=rank.environment,
        stdin=subprocess.DEVNULL if number else None,
        stdout=subprocess.PIPE if piped else None,
        stderr=subprocess.PIPE if piped else None,
        start_new_session=True,  # in a mere group of its own, reading the terminal is a SIGTTIN
        preexec_fn=prepare,
    )
