"""A file that is replaced whole, and never in place of something else."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from typing import IO


class ProfileOutputFile:
    """``what`` names its kind, whose files all start with ``mark``. Making one checks the path."""

    def __init__(self, path: str, what: str, mark: str) -> None:
        self.path, self._what = path, what
        self._folder, self._name = os.path.split(os.path.realpath(path))
        with self._naming_the_path():
            if os.path.exists(path) and not _is_empty_or_marked(path, mark.encode()):
                raise FileExistsError(
                    f"{path} exists and is not a {what} of spanmem's; name another file"
                )
            with contextlib.suppress(FileNotFoundError):
                os.lstat(path)  # for a name that is too long
            with self._draft():
                pass

    def stamp(self) -> tuple[int, int] | None:
        """Changes with each `write`, by any process."""
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(self.path)
            return found.st_ino, found.st_mtime_ns
        return None

    def write(self, parts: Iterable[str]) -> None:
        with self._naming_the_path(), self._draft() as (file, folder, draft):
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(self.path).st_mode))
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
            if not os.fstat(file.fileno()).st_nlink:
                os.link(f"/proc/self/fd/{file.fileno()}", draft, dst_dir_fd=folder)
            os.replace(draft, self._name, src_dir_fd=folder, dst_dir_fd=folder)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[tuple[IO[str], int, str]]:
        """Where it can, it has no name yet, since launchers kill a rank when another fails."""
        draft = f".spanmem-{self._what}-{secrets.token_hex(8)}"
        folder = os.open(self._folder, os.O_PATH | os.O_DIRECTORY)
        try:
            try:
                number = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder)
            except OSError:
                number = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666, dir_fd=folder)
            with open(number, "w", encoding="utf-8") as file:
                yield file, folder, draft
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            os.close(folder)

    @contextlib.contextmanager
    def _naming_the_path(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not error.errno:
                raise
            raise type(error)(
                f"cannot write the {self._what} {self.path}: {error.strerror}; name a file in a "
                "folder that exists and has room"
            ) from None


def _is_empty_or_marked(path: str, mark: bytes) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(mark)) in (b"", mark)
