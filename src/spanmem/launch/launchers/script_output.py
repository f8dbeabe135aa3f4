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
    """A pipe whose lines are copied to the descriptor ``target``, each after ``tag``."""

    source: IO[bytes]
    target: int
    tag: bytes = b""
    partial_line: bytes = b""
    write_error: OSError | None = None

    def copy_lines(self) -> bool:
        """Pass on the whole lines that have come, and return whether to go on reading.

        A rank's pipe is given up once its target fails. The launcher's own, with no tag, never is.
        """
        data = os.read(self.source.fileno(), LONGEST_LINE)
        at_end = not data
        *lines, self.partial_line = (self.partial_line + data).split(b"\n")
        if self.partial_line and (at_end or len(self.partial_line) >= LONGEST_LINE):
            lines.append(self.partial_line)
            self.partial_line = b""
        self.write_lines(lines)
        return not at_end and not (self.write_error and self.tag)

    def write_lines(self, lines: list[bytes]) -> None:
        data = b"".join(self.tag + line + b"\n" for line in lines)
        try:
            while data:
                select.select([], [self.target], [])  # the target may be non-blocking
                with suppress(BlockingIOError):
                    written = os.write(self.target, data)
                    data = data[written:]
        except OSError as error:
            self.write_error = error


def relay_output(pipes: list[OutputPipe]) -> None:
    """Copy lines until the first pipe ends, since a grandchild may never close the others."""
    with selectors.DefaultSelector() as selector:
        for pipe in pipes:
            selector.register(pipe.source, selectors.EVENT_READ, pipe)
        while not pipes[0].source.closed:
            for key, _ in selector.select():
                pipe = key.data
                if not pipe.copy_lines():
                    selector.unregister(pipe.source)
                    pipe.source.close()  # after `| head`, the rank now meets a broken pipe
        for key, _ in selector.select(0):
            key.data.copy_lines()
    for pipe in pipes:
        if pipe.partial_line:
            pipe.write_lines([pipe.partial_line])
