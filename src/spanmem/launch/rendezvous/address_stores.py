"""Places where rank 0 can leave a notice for ranks on other hosts."""

import contextlib
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from spanmem.comm.transports.unix import hashed_name
from spanmem.errors import RankFailed

NOT_JOINED = "did not call init()"
"""How the reason begins for a rank that never came to a meeting. Callers look for it."""


class AddressStore(Protocol):
    """``str`` says where it is."""

    def post(self, notice: str) -> None: ...

    def read(self) -> str | None: ...

    def close(self) -> None:
        """Takes down what this process posted."""


class FileAddressStore:
    """A file that only this user can read, in a folder that all hosts share."""

    def __init__(self, folder: str, identity: object, setting: str = "meeting_dir") -> None:
        self._path, self._posted = Path(folder, hashed_name(identity)), False
        self._cure = f"choose another {setting}"

    def __str__(self) -> str:
        return f"{self._path.parent}, which all hosts must share; if they do not, {self._cure}"

    def post(self, notice: str) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as draft:
                draft.write(notice)
            os.replace(draft.name, self._path)
        except OSError as error:
            raise ValueError(
                f"cannot write in {self._path.parent}: {error.strerror}; {self._cure}"
            ) from None
        self._posted = True

    def read(self) -> str | None:
        for folder in self._path.parents[1::-1]:
            with contextlib.suppress(OSError):
                os.listdir(folder)  # NFS would go on saying that there is no such name
        with contextlib.suppress(OSError), self._path.open() as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return file.read()
        return None

    def close(self) -> None:
        if self._posted:
            self._path.unlink(missing_ok=True)


class TorchAddressStore:
    """The store at MASTER_ADDR and MASTER_PORT, which torchrun keeps or else rank 0 does.

    It is shared with a process group that the program has, or makes later.
    """

    def __init__(self, rank: int, identity: object, patience: float) -> None:
        self._key, self._posted = hashed_name(identity), False
        self._place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._patience, self._deadline = patience, time.monotonic() + patience
        self._store: Any = None
        if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            with contextlib.suppress(RuntimeError):  # something keeps it already
                self._store = self._open(is_master=True, multi_tenant=True)

    def __str__(self) -> str:
        return "torch's store at {}, port {}".format(*self._place)

    def post(self, notice: str) -> None:
        self._reach().set(self._key, notice)
        self._posted = True

    def read(self) -> str | None:
        store = self._reach()
        try:
            return store.get(self._key).decode() if store.check([self._key]) else None
        except RuntimeError:  # it may have been that of a process group which has ended
            self._store = None
            return None

    def close(self) -> None:
        if self._posted:
            with contextlib.suppress(RuntimeError):
                self._store.delete_key(self._key)
        self._store = None

    def _reach(self) -> Any:
        while self._store is None:
            try:
                self._store = self._open(is_master=False)
            except RuntimeError:
                if time.monotonic() > self._deadline:
                    late = f"{NOT_JOINED} within {self._patience:g} s, or open {self}"
                    raise RankFailed(0, late) from None
                time.sleep(0.1)
        return self._store

    def _open(self, **role: bool) -> Any:
        from torch.distributed import TCPStore

        timeout = timedelta(seconds=max(self._deadline - time.monotonic(), 1))
        return TCPStore(*self._place, timeout=timeout, wait_for_workers=False, **role)
