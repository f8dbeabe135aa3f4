"""Collects the statements and the parameters of the C++ function that handles one row."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

ALWAYS = "true"


@dataclass(frozen=True)
class Value:
    """A row's value, as two C++ expressions that are cheap to repeat.

    Where ``valid`` is false the value is null. ``code`` then has any bits, but text is still safe
    to read.
    """

    code: str
    valid: str = ALWAYS


class CodeBuilder:
    """A CodeBuilder holds the statements written so far, and the constants that they read.

    Constants are parameters, so one compilation serves every value. The statements can read
    ``p.words`` and ``p.bytes``, and set ``failed`` to have the batch computed again with no
    generated code. That raises the function's own error, if there is one.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.words: list[int] = []
        """The parameters, as signed 64-bit words."""
        self.bytes = bytearray()
        """The constants that are too long to be words, such as text and lists."""
        self.may_fail = False
        """Whether any statement sets ``failed``."""
        self._known: dict[Hashable, Value] = {}
        self._names = 0

    def word(self, value: int = 0) -> str:
        """Add a parameter, which may be given signed or unsigned. Return its code, an ``i64``."""
        self.words.append(value - (1 << 64) if value >> 63 == 1 else value)
        return f"p.words[{len(self.words) - 1}]"

    def constant_bytes(self, data: bytes) -> str:
        """Add a constant, aligned to 16 bytes. Return its code, a ``const u8*``."""
        offset = len(self.bytes)
        self.bytes += data + bytes(-len(data) % 16)
        return f"(p.bytes + {self.word(offset)})"

    def line(self, statement: str) -> None:
        self.lines.append(statement)

    def take_lines(self) -> list[str]:
        """Return the statements so far, and begin those of another function."""
        lines, self.lines = self.lines, []
        return lines

    def name(self, stem: str = "v") -> str:
        """Return a name that no other variable has."""
        self._names += 1
        return f"{stem}{self._names}"

    def declare(self, c_type: str, code: str) -> str:
        """Compute something into a new constant, and return its name."""
        name = self.name()
        self.line(f"const {c_type} {name} = {code};")
        return name

    def fail_if(self, condition: str) -> None:
        self.may_fail = True
        self.line(f"failed |= {condition};")

    def once(self, key: Hashable, write: Callable[[], Value]) -> Value:
        """Return the value that ``write`` gave for this key, if it is in scope, or else call it."""
        if key not in self._known:
            self._known[key] = write()
        return self._known[key]

    def forget_values(self) -> None:
        self._known = {}

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """Put what is written meanwhile in braces. Its variables are forgotten afterwards."""
        known = dict(self._known)
        self.line(opening + " {")
        yield
        self.line("}")
        self._known = known
