"""Stores in which rank 0 publishes its address, so that ranks on other hosts can find it."""

import contextlib
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from spanmem.atomic_file import write_atomically
from spanmem.comm.transports.unix import hashed_name
from spanmem.errors import RankFailed

NOT_JOINED = "did not call init()"
"""How the reason begins for a rank that never came to the rendezvous. Callers look for it."""


class AddressStore(Protocol):
    """Holds one piece of text that all hosts can read. Its ``str`` says where, for messages."""

    def post(self, notice: str) -> None:
        """Publish the text, in place of any earlier one."""

    def read(self) -> str | None:
        """Return the text, or None if there is none yet. It may be an earlier job's."""

    def close(self) -> None:
        """Remove what this process posted."""


class FileAddressStore:
    """An `AddressStore` in a file that only this user can read, in a folder that all hosts share.

    ``setting`` names the option that chose the folder, for messages.
    """

    def __init__(self, folder: str, identity: object, setting: str = "meeting_dir") -> None:
        self._path = Path(folder, hashed_name(identity))
        self._remedy = f"choose another {setting}"
        self._posted = False

    def __str__(self) -> str:
        return f"{self._path.parent}, which all hosts must share; if they do not, {self._remedy}"

    def post(self, notice: str) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(self._path, 0o600) as file:
                file.write(notice.encode())
        except OSError as error:
            raise ValueError(
                f"cannot write in {self._path.parent}: {error.strerror}; {self._remedy}"
            ) from None
        self._posted = True

    def read(self) -> str | None:
        # Unless its folders are listed again, NFS would go on saying that there is no such name.
        for folder in reversed(self._path.parents[:2]):
            with contextlib.suppress(OSError):
                os.listdir(folder)
        with contextlib.suppress(OSError), self._path.open() as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return file.read()
        return None

    def close(self) -> None:
        if self._posted:
            self._path.unlink(missing_ok=True)


class TorchAddressStore:
    """An `AddressStore` in torch's ``TCPStore`` at MASTER_ADDR and MASTER_PORT.

    torchrun serves that store, or else rank 0 does. It is shared with any process group that the
    program has, or makes later.
    """

    def __init__(self, rank: int, identity: object, timeout: float) -> None:
        self._key = hashed_name(identity)
        self._host = os.environ["MASTER_ADDR"]
        self._port = int(os.environ["MASTER_PORT"])
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._posted = False
        self._store: Any = None
        if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            with contextlib.suppress(RuntimeError):  # something serves it already
                self._store = self._open(is_master=True, multi_tenant=True)

    def __str__(self) -> str:
        return f"torch's store at {self._host}, port {self._port}"

    def post(self, notice: str) -> None:
        self._connected_store().set(self._key, notice)
        self._posted = True

    def read(self) -> str | None:
        store = self._connected_store()
        try:
            return store.get(self._key).decode() if store.check([self._key]) else None
        except RuntimeError:  # the store may have been that of a process group which has ended
            self._store = None
            return None

    def close(self) -> None:
        if self._posted:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self._key)
        self._store = None

    def _connected_store(self) -> Any:
        while self._store is None:
            try:
                self._store = self._open(is_master=False)
            except RuntimeError:
                if time.monotonic() > self._deadline:
                    reason = f"{NOT_JOINED} within {self._timeout:g} s, or open {self}"
                    raise RankFailed(0, reason) from None
                time.sleep(0.1)
        return self._store

    def _open(self, **role: bool) -> Any:
        from torch.distributed import TCPStore

        timeout = timedelta(seconds=max(self._deadline - time.monotonic(), 1))
        return TCPStore(self._host, self._port, timeout=timeout, wait_for_workers=False, **role)
