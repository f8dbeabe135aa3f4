"""Writes a single file so that readers see its old contents or its new ones, and never a part.

Whole folders of output are committed by `spanmem.io.commit`.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file, which is synced and replaces ``path`` if the block ends without an error.

    ``mode`` gives its permissions, less the umask. Where the file system allows, the file has no
    name while it is written, so a process that is killed leaves nothing behind.
    """
    parent, name = os.path.split(os.path.abspath(path))
    temporary_name = f".spanmem-{secrets.token_hex(8)}"
    folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
    try:
        try:
            descriptor = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=folder)
            is_named = False
        except OSError:
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            descriptor = os.open(temporary_name, flags, mode, dir_fd=folder)
            is_named = True
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if not is_named:
                os.link(f"/proc/self/fd/{descriptor}", temporary_name, dst_dir_fd=folder)
        os.replace(temporary_name, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_name, dir_fd=folder)
        os.close(folder)
