"""Writes a trace or a report, without ever replacing a file of another kind."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator

from spanmem.atomic_file import write_atomically


class ProfileOutputFile:
    """The path of a trace or a report, whose contents are always replaced whole.

    ``kind`` is "trace" or "report", for messages. All files of that kind start with ``magic``. The
    constructor raises if the path cannot be written, so that a job fails before it has run.
    """

    def __init__(self, path: str, kind: str, magic: str) -> None:
        self.path = path
        self._kind = kind
        self._real_path = os.path.realpath(path)
        with self._reporting_errors():
            if os.path.exists(path) and not _is_empty_or_starts_with(path, magic.encode()):
                raise FileExistsError(
                    f"{path} exists and is not a {kind} of spanmem's; name another file"
                )
            with contextlib.suppress(FileNotFoundError):
                os.lstat(path)  # This raises for a name that is too long.
            tempfile.TemporaryFile(dir=os.path.dirname(self._real_path)).close()

    def stamp(self) -> tuple[int, int] | None:
        """Return a value that changes with each `write` by any process, or None with no file."""
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.path)
            return status.st_ino, status.st_mtime_ns
        return None

    def write(self, parts: Iterable[str]) -> None:
        """Replace the file with the joined ``parts``. It keeps its permissions."""
        with self._reporting_errors(), write_atomically(self._real_path) as file:
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(self.path).st_mode))
            file.writelines(map(str.encode, parts))

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Add the path and a remedy to the system's errors."""
        try:
            yield
        except OSError as error:
            if not error.errno:
                raise
            raise type(error)(
                f"cannot write the {self._kind} {self.path}: {error.strerror}; name a file in a "
                "folder that exists and has room"
            ) from None


def _is_empty_or_starts_with(path: str, magic: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(magic)) in (b"", magic)
