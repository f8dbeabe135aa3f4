"""Reading a source in tests."""

import pickle
from types import SimpleNamespace

import pyarrow as pa


def as_rank(ctx, rank, size):
    """Reading makes no collective call, so one process can stand for any rank."""
    return SimpleNamespace(
        runtime=ctx.runtime, memory=ctx.memory, device=ctx.device, rank=rank, size=size
    )


def tables_of(ctx, source, rank=0, size=1, allowance=None):
    source = pickle.loads(pickle.dumps(source))
    allowance = allowance or ctx.memory.host_budget // 4
    for partition, table in source.read(as_rank(ctx, rank, size), allowance):
        assert partition == -1 and table.schema == source.schema
        max_bytes = (
            ctx.runtime.operator_budget if ctx.runtime.gpu else ctx.runtime.batch_bytes
        ) // 2
        assert len(table) == 1 or table.nbytes <= max_bytes
        yield table


def read_all(ctx, source, rank=0, size=1, allowance=None):
    tables = tables_of(ctx, source, rank, size, allowance)
    records = [record for table in tables for record in table.to_arrow().to_batches()]
    return pa.Table.from_batches(records, source.schema)


def read_in_shares(ctx, source, size, allowance=None):
    return pa.concat_tables(read_all(ctx, source, rank, size, allowance) for rank in range(size))
