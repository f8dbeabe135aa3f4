"""The form in which a table or an array is spilled and sent."""

from dataclasses import dataclass

from spanmem.memory.buffer import Buffer


@dataclass(frozen=True)
class PackedBuffers:
    """Buffers, a ``header`` that says what they mean, and the ``codec`` of their bytes."""

    header: bytes
    buffers: tuple[Buffer, ...]
    codec: str = "none"

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)
