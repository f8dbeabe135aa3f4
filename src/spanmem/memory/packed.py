"""All that spilling and transports know of a table or an array."""

from dataclasses import dataclass

from spanmem.memory.buffer import Buffer


@dataclass(frozen=True)
class PackedBuffers:
    """``header`` says what the buffers mean. ``codec`` says how their bytes are encoded."""

    header: bytes
    buffers: tuple[Buffer, ...]
    codec: str = "none"

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)
