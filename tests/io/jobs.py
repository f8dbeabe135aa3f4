"""Jobs that write through a `ParquetFolderWriter`."""

import os
import signal

import pyarrow as pa

import spanmem as sm
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.writer.folder import ParquetFolderWriter

SCHEMA = pa.schema({"k": pa.int64()})
ALLOWANCE = 4 << 20


def pieces(*values):
    return lambda nbytes: [sm.Table.from_arrow(pa.table({"k": values}, SCHEMA))]


def write_runs(ctx, folder, first=0, overwrite=False, filesystem=None):
    """Each rank writes twelve files of a row each, which count up from ``first``."""
    with ParquetFolderWriter(ctx, folder, overwrite, filesystem) as out:
        start = first + 12 * ctx.rank
        for some in (range(start, start + 11), [start + 11]):
            out.write(SCHEMA, ((None, pieces(value)) for value in some), ALLOWANCE)
        out.commit(None)


def write_partitions(ctx, folder, partitioning, overwrite=False, filesystem=None):
    """The even partitions have a row, which is their number."""
    own = range(0, partitioning.partitions, 2)[ctx.rank :: ctx.size]
    with ParquetFolderWriter(ctx, folder, overwrite, filesystem) as out:
        out.write(SCHEMA, [(p, pieces(p)) for p in own], ALLOWANCE)
        out.commit(partitioning)


def rewrite(ctx, folder, filesystem=None):
    tables = open_parquet(folder, filesystem=filesystem).read(ctx, ALLOWANCE)
    with ParquetFolderWriter(ctx, folder, True, filesystem) as out:
        out.write(SCHEMA, [(None, lambda nbytes: (table for _, table in tables))], ALLOWANCE)
        out.commit(None)


def fail_part_way(ctx, folder, culprit, dies=False, filesystem=None):
    with ParquetFolderWriter(ctx, folder, True, filesystem) as out:
        out.write(SCHEMA, [(None, pieces(-1))], ALLOWANCE)
        sm.barrier()
        if ctx.rank == culprit:
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("on purpose")
        out.write(SCHEMA, [(None, pieces(-2))] * 5, ALLOWANCE)
        out.commit(None)
