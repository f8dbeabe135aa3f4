"""What a plan knows of its input, whatever the format."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from spanmem.context import Context
from spanmem.table.table import Table

if TYPE_CHECKING:
    from spanmem.io.listing.file_listing import FileListing


@dataclass(frozen=True)
class Partitioning:
    """Each row is in the partition that the current hash gives its ``keys``."""

    keys: tuple[str, ...]
    partitions: int


class FileSource(Protocol):
    """Files that have been found and described. It is immutable, and can be pickled."""

    @property
    def listing(self) -> "FileListing":
        """The files."""

    @property
    def name(self) -> str:
        """Short, for errors."""

    @property
    def description(self) -> str:
        """One line for a plan."""

    @property
    def fingerprint(self) -> str:
        """Equal on ranks that would read the same rows."""

    @property
    def schema(self) -> pa.Schema:
        """Of what `read` gives."""

    @property
    def rows(self) -> int | None:
        """Exact, or None if only reading would tell."""

    @property
    def nbytes(self) -> int:
        """An estimate of the chosen columns' size in memory, before any rows are filtered."""

    @property
    def partitioning(self) -> Partitioning | None: ...

    def select(self, names: Sequence[str]) -> "FileSource":
        """Reads only these columns, in this order."""

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        """This rank's share, as (partition, table), with no collective call and no empty table.

        Shares are even runs, so rank order is input order, and the partition is -1. With
        ``by_partition``, rank r has each partition p with ``p * size // partitions == r``, in turn.

        At most ``allowance`` host bytes are reserved for decoding. Tables that wait for the caller
        can spill. Any thread may advance or close the generator.
        """
