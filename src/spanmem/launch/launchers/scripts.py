"""Starts, watches and stops the processes of ``spanmem run``."""

import os
import queue
import resource
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import psutil

from spanmem.device import libc
from spanmem.device.numa import NumaBinding
from spanmem.launch.launchers.interface import describe_exit_code
from spanmem.launch.launchers.script_output import OutputPipe, relay_output
from spanmem.threads import start_thread

FAILURE_GRACE_SECONDS = 10.0
"""How long the other ranks have to end after one has failed."""
SIGNAL_GRACE_SECONDS = 3.0
"""How long the ranks have to end after a signal has been passed on to them."""

_STDOUT = 1
_STDERR = 2


@dataclass(frozen=True)
class ScriptSpec:
    """How to start one rank's process."""

    command: list[str]
    environment: dict[str, str]
    binding: NumaBinding


class ScriptProcesses:
    """The running ranks of ``spanmem run``. None is left after `close`.

    Make it on the main thread while there is no other, since Python runs between fork and exec.
    """

    def __init__(self, specs: list[ScriptSpec], *, tag_output: bool, warn_unbound: bool) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._running = set(range(len(specs)))
        self._exits: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

        _prepare_to_spawn(len(specs))
        try:
            for rank, spec in enumerate(specs):
                self._children.append(_spawn(rank, spec, tag_output, warn_unbound))
        except BaseException:
            self._kill_all()
            raise

        # Our own lines are relayed too, so that they split no other and never wait for a reader.
        read_end, write_end = os.pipe()
        self._notices = os.fdopen(write_end, "wb", buffering=0)
        self._pipes = [OutputPipe(os.fdopen(read_end, "rb"), _STDERR)]
        for rank, child in enumerate(self._children):
            start_thread("wait", self._wait_for_exit, rank)
            for source, target in ((child.stdout, _STDOUT), (child.stderr, _STDERR)):
                if source:
                    self._pipes.append(OutputPipe(source, target, tag=b"[%d] " % rank))
        self._relay = start_thread("output", relay_output, self._pipes)

    def wait(self) -> int:
        """Wait for the ranks, and return the first failure's status as a shell gives it, or 0."""
        status = 0
        while self._running and not status:
            status = self._next_exit(None)
        self._allow_time_to_exit(FAILURE_GRACE_SECONDS)
        self.close(flush_timeout=None)
        for pipe in self._pipes:
            error = pipe.write_error
            if error and not isinstance(error, BrokenPipeError):
                with suppress(OSError):
                    os.write(_STDERR, f"spanmem: some output is lost: {error.strerror}\n".encode())
                return status or 1
        return status

    def forward_signal(self, number: int) -> None:
        """Send the ranks a signal, and give them a moment to end."""
        for rank in self._running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._children[rank].pid, number)
        self._allow_time_to_exit(SIGNAL_GRACE_SECONDS, quietly=True)

    def close(self, flush_timeout: float | None = 1.0) -> None:
        """Kill the ranks. The reader of our output has ``flush_timeout`` s to take the rest."""
        self._kill_all()
        self._notices.close()
        self._relay.join(flush_timeout)

    def _wait_for_exit(self, rank: int) -> None:
        with suppress(ChildProcessError):
            # WNOWAIT keeps the id from being used again before `_kill_all` has sent to its group.
            ending = os.waitid(os.P_PID, self._children[rank].pid, os.WEXITED | os.WNOWAIT)
            assert ending is not None
            code = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
            self._exits.put((rank, code))

    def _next_exit(self, timeout: float | None, quietly: bool = False) -> int:
        """Wait for a rank to end, and return its status as a shell gives it."""
        rank, code = self._exits.get(timeout=timeout)
        self._running.discard(rank)
        if code and not quietly:
            self._notify(f"rank {rank} {describe_exit_code(code)}")
        return code if code >= 0 else 128 - code

    def _allow_time_to_exit(self, seconds: float, quietly: bool = False) -> None:
        """Wait a while for the ranks to end, and name those that `close` will have to kill."""
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while self._running:
                self._next_exit(max(deadline - time.monotonic(), 0), quietly)
        while self._running:
            self._notify(f"killing rank {self._running.pop()}, still there after {seconds:g} s")

    def _notify(self, text: str) -> None:
        self._notices.write(f"spanmem: {text}\n".encode())

    def _kill_all(self) -> None:
        """Kill the ranks and all their descendants, some of which may lead groups of their own."""
        children_of = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children_of[process.info["ppid"]].append(process.pid)
        doomed = [child.pid for child in self._children if child.returncode is None]
        for pid in doomed:  # the list grows as it is walked
            doomed += children_of.pop(pid, [])
            for kill in (os.killpg, os.kill):
                with suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
        for child in self._children:
            child.wait()


def _prepare_to_spawn(ranks: int) -> None:
    """Mend what this process may have inherited, and allow it two pipes for each rank."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN discards exit statuses

    # Fill any closed standard stream, whose number a pipe would otherwise take.
    null = os.open(os.devnull, os.O_RDWR)
    while null <= _STDERR:
        os.set_inheritable(null, True)
        null = os.open(os.devnull, os.O_RDWR)
    os.close(null)

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 2 * ranks, hard), hard))


def _spawn(rank: int, spec: ScriptSpec, piped: bool, warn_unbound: bool) -> subprocess.Popen[bytes]:
    launcher_pid = os.getpid()

    def before_exec() -> None:
        libc.die_with_parent()
        if os.getppid() != launcher_pid:  # the launcher died before that call
            os._exit(1)
        refused = " or ".join(spec.binding.apply())
        if refused and warn_unbound:
            warning = f"spanmem: rank {rank} could not be bound to {refused}\n"
            with suppress(OSError):
                os.write(_STDERR, warning.encode())

    return subprocess.Popen(
        spec.command,
        env=spec.environment,
        stdin=None if rank == 0 else subprocess.DEVNULL,
        stdout=subprocess.PIPE if piped else None,
        stderr=subprocess.PIPE if piped else None,
        start_new_session=True,  # in a mere group of its own, reading the terminal is a SIGTTIN
        preexec_fn=before_exec,
    )
