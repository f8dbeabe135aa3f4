"""A shuffle from Parquet files to Parquet files, as each rank runs it."""

import socket
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spanmem.collectives.shuffler import Shuffler
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.errors import DamagedData
from spanmem.files import parquet_reader, parquet_writer
from spanmem.files.manifest import Key, Manifest, Part, part_name
from spanmem.files.scan import Scan
from spanmem.stats import Stats
from spanmem.table.hash import HASH_VERSION


@dataclass(frozen=True)
class Advance:
    """News for a progress bar: ``step`` is "read" or "write"."""

    step: str
    rows: int


@dataclass(frozen=True)
class RankResult:
    """``files`` has rows and bytes by name. ``table_bytes`` is of the rows read, in memory."""

    device: str
    files: dict[str, tuple[int, int]]
    table_bytes: int
    stats: Stats


def shuffle_share(
    ctx: Context, scan: Scan, on: list[str], partitions: int, folder: Path
) -> RankResult:
    table_bytes = 0
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{socket.gethostname()} does not see {folder.parent}; write where all hosts can"
        )
    with Shuffler(partitions, ctx=ctx) as shuffler:
        with closing(parquet_reader.read(ctx, scan, scan.share(ctx.rank, ctx.size))) as tables:
            for table in tables:
                with table:
                    shuffler.insert(table, on)
                    table_bytes += table.nbytes
                    ctx._report(Advance("read", len(table)))
        shuffler.finish()
        own = shuffler.local_partitions
        parts = [(folder / part_name(p), partial(shuffler.extract, p)) for p in own]
        largest_share = max(all_gather(table_bytes, ctx))
        files = parquet_writer.write(
            ctx, scan.schema, parts, largest_share, lambda rows: ctx._report(Advance("write", rows))
        )
    return RankResult(ctx.device, files, table_bytes, ctx.stats())


def describe(scan: Scan, on: list[str], partitions: int, results: list[RankResult]) -> Manifest:
    """Raises unless as many rows were written as the inputs' footers state."""
    files = {name: sizes for result in results for name, sizes in result.files.items()}
    parts = [Part(name, *files[name]) for name in map(part_name, range(partitions))]
    if (rows := sum(part.rows for part in parts)) != scan.rows:
        raise DamagedData(
            f"the input's footers state {scan.rows:,} rows, but it gave {rows:,}; "
            "a file is damaged, or changed while it was read"
        )
    keys = [Key(name, str(scan.schema.field(name).type)) for name in on]
    return Manifest(HASH_VERSION, keys, partitions, rows, parts)
