"""The client's side of `to_dataset` and `from_dataset`.

Partitions take one of three routes. If the ranks live in the current Dask client's workers, tasks
in those workers hand them over. If the ranks live elsewhere, they pass through the client. With no
client, Dask's local scheduler computes them, or a temporary file keeps them.
"""

import contextlib
import itertools
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import dask.config
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from dask.base import compute
from dask.dataframe.utils import clear_known_categories
from dask.delayed import delayed
from distributed import Client, Future, as_completed

from spanmem.dask._operations import checked_meta
from spanmem.dask._transfer import staging
from spanmem.dask._transfer.arrow import check_names, common_schema, level_names, to_frame, to_table
from spanmem.dask._transfer.colocation import current_client, submit_to, workers_of_ranks
from spanmem.dask._transfer.spool import TableSpool
from spanmem.dask._transfer.staging import PartitionSummary, StagedPartition
from spanmem.launch.session import Session


def to_dataset(session: Session, ddf: dd.DataFrame, name: str) -> None:
    """Compute a dataframe, and make its rows, in order, the `Dataset` at ``ctx.state[name]``.

    Each rank gets a run of partitions, which spill under its budgets. Index levels become columns,
    unless they are integers with no name. If this raises, ``ctx.state`` is as it was.
    """
    meta = checked_meta(ddf, "ddf")
    check_names(meta)
    levels = level_names(meta)
    with _transfer(session, name) as token:
        session.run(staging.open_area, token)
        tables = [delayed(to_table)(part, levels) for part in ddf.to_delayed()]
        targets = [
            StagedPartition(token, rank=number * session.size // len(tables), number=number)
            for number in range(len(tables))
        ]
        client = current_client()
        if client is None:
            summaries = _put_without_client(session, targets, tables)
        elif workers := workers_of_ranks(client, token, session.size):
            summaries = _put_in_workers(client, workers, targets, tables)
        else:
            summaries = _put_through_client(client, session, targets, tables)

        schemas = [summary.schema for summary in summaries if summary.rows]
        schema = common_schema(schemas or [summaries[0].schema])
        # The dataset gets its name only once every rank has made its part.
        session.run(staging.make_dataset, token, schema, token)
        session.run(staging.rename_dataset, token, name)


def from_dataset(session: Session, name: str) -> dd.DataFrame:
    """Return a dataframe with a copy of the rows of the `Dataset` at ``ctx.state[name]``, in order.

    The dataset's plan runs now, and the session may be closed afterwards. The copy lies on the
    current Dask client's workers, or with no client in a temporary file. The index numbers the rows
    from 0, and the divisions are known.
    """
    with _transfer(session, name) as token:
        by_rank = session.run(staging.stage_dataset, token, name)
        with_nulls = frozenset().union(*(staged.with_nulls for staged in by_rank))
        no_rows = by_rank[0].schema.empty_table()
        meta = clear_known_categories(to_frame(no_rows, with_nulls))
        sources = []
        lengths = []
        for rank, staged in enumerate(by_rank):
            sources += [StagedPartition(token, rank, n) for n in range(len(staged.lengths))]
            lengths += staged.lengths
        if not sources:
            return _from_parts([delayed(to_frame(no_rows, with_nulls))], meta, None)
        *first_rows, total = itertools.accumulate(lengths, initial=0)

        client = current_client()
        if client is None:
            parts = _get_into_spool(session, sources, with_nulls, first_rows)
        elif workers := workers_of_ranks(client, token, session.size):
            parts = _get_in_workers(client, workers, sources, with_nulls, first_rows)
        else:
            parts = [
                client.scatter(to_frame(_take(session, source), with_nulls, first_row), hash=False)
                for source, first_row in zip(sources, first_rows, strict=True)
            ]
        return _from_parts(parts, meta, divisions=(*first_rows, total - 1))


@contextlib.contextmanager
def _transfer(session: Session, name: str) -> Iterator[str]:
    """Check the arguments, and yield a new token. Its staging areas are closed at the end."""
    if not isinstance(session, Session):
        raise TypeError(f"session must be a spanmem.Session, not a {type(session).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"name is a key of ctx.state, and must be a string, not {name!r}")
    token = uuid.uuid4().hex
    try:
        yield token
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The session may have ended.
            session.run(staging.close_area, token)
        raise
    session.run(staging.close_area, token)


def _put(session: Session, target: StagedPartition, table: pa.Table) -> Any:
    """Send a table from this process to its rank, and return its `PartitionSummary`."""
    return session.run(staging.put_on_owner, target, table)[target.rank]


def _put_without_client(
    session: Session, targets: list[StagedPartition], tables: list[Any]
) -> list[PartitionSummary]:
    def send(target: StagedPartition, table: pa.Table) -> Any:
        return _put(session, target, table)

    sends = map(delayed(send, pure=False), targets, tables)
    # Other processes could not reach the session.
    scheduler = "threads" if dask.config.get("scheduler", None) == "processes" else None
    return list(compute(*sends, scheduler=scheduler))


def _put_in_workers(
    client: Client, workers: list[str], targets: list[StagedPartition], tables: list[Any]
) -> list[PartitionSummary]:
    futures = []
    for target, table in zip(targets, client.compute(tables), strict=True):
        key = f"put-{target.token}-{target.number}"
        futures.append(submit_to(client, workers[target.rank], key, staging.put, target, table))
    del table  # Dask keeps a table for as long as its future lives.
    summaries: list[PartitionSummary] = client.gather(futures)
    return summaries


def _put_through_client(
    client: Client, session: Session, targets: list[StagedPartition], tables: list[Any]
) -> list[PartitionSummary]:
    waiting = dict(zip(client.compute(tables), targets, strict=True))
    summaries = {}
    for future in as_completed(waiting):
        target = waiting.pop(future)
        summaries[target] = _put(session, target, future.result())
        future.release()
    return [summaries[target] for target in targets]


def _take(session: Session, source: StagedPartition) -> pa.Table:
    """Move a table from its rank to this process."""
    return session.run(staging.take_from_owner, source)[source.rank]


def _get_into_spool(
    session: Session,
    sources: list[StagedPartition],
    with_nulls: Collection[str],
    first_rows: list[int],
) -> list[Any]:
    spool = TableSpool()
    for source in sources:
        spool.add(_take(session, source))
    return [
        delayed(_read_frame)(spool, number, with_nulls, first_row)
        for number, first_row in enumerate(first_rows)
    ]


def _get_in_workers(
    client: Client,
    workers: list[str],
    sources: list[StagedPartition],
    with_nulls: Collection[str],
    first_rows: list[int],
) -> list["Future[Any]"]:
    """Copy each partition in its rank's worker, and wait until all are done or one has failed."""
    futures = []
    for source, first_row in zip(sources, first_rows, strict=True):
        worker = workers[source.rank]
        key = f"get-{source.token}-{first_row}"
        futures.append(submit_to(client, worker, key, _get_frame, source, with_nulls, first_row))
    for future in as_completed(futures):
        if future.status != "finished":
            future.result()  # This raises the task's error.
    return futures


def _get_frame(
    source: StagedPartition, with_nulls: Collection[str], first_row: int
) -> pd.DataFrame:
    return to_frame(staging.get(source), with_nulls, first_row)


def _read_frame(
    spool: TableSpool, number: int, with_nulls: Collection[str], first_row: int
) -> pd.DataFrame:
    return to_frame(spool.read(number), with_nulls, first_row)


def _from_parts(
    parts: list[Any], meta: pd.DataFrame, divisions: tuple[int, ...] | None
) -> dd.DataFrame:
    frame: dd.DataFrame = dd.from_delayed(parts, meta, divisions, verify_meta=False)
    return frame
