"""A `Rendezvous` through MPI, which leaves the program free to use MPI too."""

import signal
import sys
import time

from mpi4py import MPI

from spanmem.comm.transports import mpi
from spanmem.comm.transports.authentication import new_secret
from spanmem.comm.transports.protocol import Transport
from spanmem.config import Settings
from spanmem.context import Context
from spanmem.launch.rendezvous.interface import Rendezvous, TransportFactory

_FINALIZE_SECONDS = 5
_lost_a_rank = False


class MpiRendezvous:
    """A `Rendezvous` on two copies of ``COMM_WORLD``, which an `MpiTransport` may take over."""

    def __init__(self, rank: int, size: int, settings: Settings) -> None:
        if not MPI.Is_initialized() or MPI.Is_finalized():
            raise RuntimeError("MPI is not running; call init() between MPI's Init and Finalize")
        if MPI.COMM_WORLD.size != size:
            raise ValueError(
                f"the launcher started {size} ranks, but mpi4py sees {MPI.COMM_WORLD.size}; "
                "install one that uses the launcher's own MPI"
            )
        self.rank = rank
        self.size = size
        self._control = _duplicate_world(settings.startup_timeout)
        self._payloads = _duplicate_world(settings.startup_timeout)
        self._transport_owns_them = False
        self.secret = self._control.bcast(new_secret())
        self.transports: dict[str, TransportFactory] = {}
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self.transports["mpi"] = self._open_transport

    def gather(self, value: object) -> list[object]:
        return list(self._control.allgather(value))

    def close(self) -> None:
        if not self._transport_owns_them:
            self._control.Free()
            self._payloads.Free()

    def _open_transport(
        self, rendezvous: Rendezvous, settings: Settings, address: str
    ) -> Transport:
        self._transport_owns_them = True
        return mpi.MpiTransport(self._control, self._payloads, settings.heartbeat_timeout)


def _duplicate_world(timeout: float) -> MPI.Intracomm:
    comm, request = MPI.COMM_WORLD.Idup()
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            mpi.abandoned.append(request)
            raise TimeoutError(f"some rank did not call init() within {timeout:g} s")
        time.sleep(0.001)
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm


def close_before_finalize(ctx: Context) -> None:
    """Have the context closed before MPI ends, and note then whether it lost a rank.

    MPICH stops locking before it runs callbacks, and may then abort if our thread was in a call.
    So ``MPI.Finalize`` is wrapped, and the callback serves only other ways to end MPI.
    """
    original_finalize = MPI.Finalize
    callback_is_pending = True

    def finalize_callback(*_: object) -> None:
        nonlocal callback_is_pending
        if callback_is_pending:
            callback_is_pending = False
            ctx.close()

    def close_and_finalize() -> None:
        try:
            ctx.close()
        finally:
            original_finalize()

    vars(MPI)["Finalize"] = close_and_finalize
    # MPI deletes the attributes of COMM_SELF first as it ends.
    key = MPI.Comm.Create_keyval(delete_fn=finalize_callback)
    MPI.COMM_SELF.Set_attr(key, 0)

    def remove_hooks() -> None:
        global _lost_a_rank
        nonlocal callback_is_pending
        if MPI.Finalize is close_and_finalize:
            vars(MPI)["Finalize"] = original_finalize
        if ctx.communicator.lost:
            _lost_a_rank = True
        if callback_is_pending:
            callback_is_pending = False
            MPI.COMM_SELF.Delete_attr(key)
            MPI.Comm.Free_keyval(key)

    ctx.after_close.append(remove_hooks)


def limit_finalizing() -> None:
    """After a failure, have the system end this process within seconds. Call this at exit.

    ``MPI_Finalize`` waits for all ranks, even a frozen one. Once this process has been killed, the
    launcher ends the job.
    """
    if _lost_a_rank or mpi.abandoned or hasattr(sys, "last_value"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_FINALIZE_SECONDS)
