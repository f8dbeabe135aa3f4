"""The interface through which a plan reads files, whatever their format."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from spanmem.context import Context
from spanmem.io.listing.partitioning import Partitioning
from spanmem.table.table import Table

if TYPE_CHECKING:
    from spanmem.io.listing.file_listing import FileListing


class FileSource(Protocol):
    """Files that have been listed, and whose schema is known. A source is immutable and pickles."""

    @property
    def listing(self) -> "FileListing":
        """The files that are read."""

    @property
    def name(self) -> str:
        """A short name for the files, for error messages."""

    @property
    def description(self) -> str:
        """The line that `Dataset.explain` shows for the files."""

    @property
    def fingerprint(self) -> str:
        """A text that is equal on ranks that would read the same rows."""

    @property
    def schema(self) -> pa.Schema:
        """The schema of the tables that `read` yields."""

    @property
    def rows(self) -> int | None:
        """The exact number of rows, or None if only reading them would tell."""

    @property
    def nbytes(self) -> int:
        """An estimate of the chosen columns' size in memory, before any rows are filtered."""

    @property
    def partitioning(self) -> Partitioning | None:
        """How the files were hash-partitioned, if that is known and the keys are chosen."""

    def select(self, names: Sequence[str]) -> "FileSource":
        """Return a source that reads only these columns, in this order."""

    def read(
        self, ctx: Context, allowance: int, by_partition: bool = False
    ) -> Generator[tuple[int, Table], None, None]:
        """Yield this rank's rows as (partition, table), with no collective call and no empty table.

        Each rank gets an even share of consecutive rows, so rank order is input order, and the
        partition is -1. With ``by_partition``, rank r instead gets each partition p for which
        ``p * size // partitions == r``, in turn.

        At most ``allowance`` host bytes are reserved for decoding. Tables that wait for the caller
        can spill. Any thread may advance or close the generator.
        """
