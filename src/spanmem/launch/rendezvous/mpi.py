"""A `Rendezvous` through MPI, beside whatever the program does with it."""

import signal
import sys
import time
from collections.abc import Callable

from mpi4py import MPI

from spanmem.comm.transports import mpi
from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.protocol import Transport
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.launch.rendezvous.bootstrap import Rendezvous

_FINALIZE_SECONDS = 5
_losses: list[object] = []


class MpiRendezvous:
    def __init__(self, rank: int, size: int, settings: Settings) -> None:
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise RuntimeError("MPI is not running; call init() between MPI's Init and Finalize")
        if MPI.COMM_WORLD.size != size:
            raise ValueError(
                f"the launcher started {size} ranks, but mpi4py sees {MPI.COMM_WORLD.size}; "
                "install one that uses the launcher's own MPI"
            )
        self.rank, self.size, self._used = rank, size, False
        self._comms = [_duplicate(settings.startup_timeout) for _ in ("control", "payloads")]
        self.secret = self._comms[0].bcast(new_secret())
        threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.transports: dict[str, Callable[[Rendezvous, Settings, str], Transport]]
        self.transports = {"mpi": self._open} if threaded else {}

    def gather(self, value: object) -> list[object]:
        return list(self._comms[0].allgather(value))

    def close(self) -> None:
        for comm in () if self._used else self._comms:
            comm.Free()

    def look_after(self, ctx: Context) -> None:
        """Close it before MPI ends, and note whether it lost a rank.

        MPICH stops locking before it runs callbacks, and may then abort if our thread was in a
        call. So ``MPI.Finalize`` is wrapped, and the callback serves only other ways to end it.
        """
        contexts, finalize = [ctx], MPI.Finalize

        def before_finalizing(*_: object) -> None:
            if contexts:
                contexts.pop().close()

        def close_and_finalize() -> None:
            try:
                ctx.close()
            finally:
                finalize()

        vars(MPI)["Finalize"] = close_and_finalize
        key = MPI.Comm.Create_keyval(delete_fn=before_finalizing)
        MPI.COMM_SELF.Set_attr(key, 0)

        def forget() -> None:
            if MPI.Finalize is close_and_finalize:
                vars(MPI)["Finalize"] = finalize
            _losses.extend(filter(None, [ctx.communicator.lost]))
            if contexts:
                contexts.clear()
                MPI.COMM_SELF.Delete_attr(key)
                MPI.Comm.Free_keyval(key)

        ctx.after_close.append(forget)

    def _open(self, meeting: Rendezvous, settings: Settings, address: str) -> Transport:
        self._used = True
        return mpi.MpiTransport(self._comms[0], self._comms[1], settings.heartbeat_timeout)


def _duplicate(patience: float) -> MPI.Intracomm:
    (comm, request), deadline = MPI.COMM_WORLD.Idup(), time.monotonic() + patience
    while not request.Test():
        if time.monotonic() > deadline:
            mpi.abandoned.append(request)
            raise TimeoutError(f"some rank did not call init() within {patience:g} s")
        time.sleep(0.001)
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


def limit_finalizing() -> None:
    """At exit. MPI's own ending waits for all ranks, even a frozen one, so after a failure have the
    system end this process soon, and with it the launcher end the job.
    """
    if _losses or mpi.abandoned or hasattr(sys, "last_value"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_FINALIZE_SECONDS)
