"""Passes on the output of ``spanmem run``'s ranks, a whole line at a time."""

import os
import select
import selectors
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

LONGEST_LINE = 1 << 20  # also the most that a pipe holds, so one read empties it


@dataclass
class OutputPipe:
    source: IO[bytes]
    target: int
    tag: bytes = b""
    rest: bytes = b""
    error: OSError | None = None

    def copy(self) -> bool:
        """Pass on the whole lines that have come. False once the stream is of no more use."""
        data = os.read(self.source.fileno(), LONGEST_LINE)
        *lines, self.rest = (self.rest + data).split(b"\n")
        if self.rest and (not data or len(self.rest) >= LONGEST_LINE):
            lines, self.rest = [*lines, self.rest], b""
        self.write(lines)
        return bool(data) and not (self.error and self.tag)

    def write(self, lines: list[bytes]) -> None:
        data = b"".join(self.tag + line + b"\n" for line in lines)
        try:
            while data:
                select.select([], [self.target], [])
                with suppress(BlockingIOError):
                    data = data[os.write(self.target, data) :]
        except OSError as error:
            self.error = error


def relay_output(streams: list[OutputPipe]) -> None:
    """Ends with the first stream, since a grandchild may hold the others open for ever."""
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream.source, selectors.EVENT_READ, stream)
        while not streams[0].source.closed:
            for key, _ in selector.select():
                if not key.data.copy():
                    selector.unregister(key.fileobj)
                    key.data.source.close()  # after `| head`, the rank now meets a broken pipe
        for key, _ in selector.select(0):
            key.data.copy()
    for stream in streams:
        if stream.rest:
            stream.write([stream.rest])
