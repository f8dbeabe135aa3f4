"""Dask dataframes into a session's ranks, and out of them."""

import contextlib
import itertools
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import dask.config
import dask.dataframe as dd
import pandas as pd
from dask.base import compute
from dask.dataframe.utils import clear_known_categories
from dask.delayed import delayed
from distributed import Client, Future, as_completed

from spanmem.dask._operations import checked_meta
from spanmem.dask._transfer import staging
from spanmem.dask._transfer.arrow import check_names, common_schema, level_names, to_frame, to_table
from spanmem.dask._transfer.colocation import current_client, submit_to, workers_of
from spanmem.dask._transfer.spool import TableSpool
from spanmem.dask._transfer.staging import StagedPartition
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
        session.run(staging.open_depot, token)
        tables = [delayed(to_table)(part, levels) for part in ddf.to_delayed()]
        places = [
            StagedPartition(token, n * session.size // len(tables), n) for n in range(len(tables))
        ]

        def send(place: StagedPartition, table: Any) -> Any:
            return session.run(staging.put_on, place, table)[place.rank]

        if (client := current_client()) is None:
            sends = map(delayed(send, pure=False), places, tables)
            # Other processes could not reach the session.
            local = "threads" if dask.config.get("scheduler", None) == "processes" else None
            receipts = list(compute(*sends, scheduler=local))
        elif workers := workers_of(client, token, session.size):
            puts = [
                submit_to(client, workers[p.rank], f"put-{token}-{p.number}", staging.put, p, table)
                for p, table in zip(places, client.compute(tables), strict=True)
            ]
            receipts = client.gather(puts)
        else:
            waiting = dict(zip(client.compute(tables), places, strict=True))
            sent = {}
            for future in as_completed(waiting):
                place = waiting.pop(future)
                sent[place] = send(place, future.result())
                future.release()
            receipts = [sent[place] for place in places]
        schemas = [schema for schema, rows in receipts if rows] or [receipts[0][0]]
        # The dataset gets its name only once every rank has made its part.
        session.run(staging.make_dataset, token, common_schema(schemas), token)
        session.run(staging.rename, token, name)


def from_dataset(session: Session, name: str) -> dd.DataFrame:
    """A dataframe with a copy of the rows, in order, of the `Dataset` at ``ctx.state[name]``.

    The dataset's plan runs now, and the session may be closed afterwards. The copy lies on the
    current Dask client's workers, or with no client in a temporary file. The index numbers the rows
    from 0, and the divisions are known.
    """
    with _transfer(session, name) as token:
        stocks = session.run(staging.stock_dataset, token, name)
        with_nulls = frozenset().union(*(stock.with_nulls for stock in stocks))
        meta = clear_known_categories(to_frame(stocks[0].schema.empty_table(), with_nulls))
        places = [
            StagedPartition(token, r, n)
            for r, stock in enumerate(stocks)
            for n in range(len(stock.rows))
        ]
        if not places:
            empty = to_frame(stocks[0].schema.empty_table(), with_nulls)
            return _of_parts([delayed(empty)], meta, None)
        lengths = [rows for stock in stocks for rows in stock.rows]
        *starts, total = itertools.accumulate(lengths, initial=0)
        divisions = (*starts, total - 1)
        tables = (session.run(staging.take_from, place)[place.rank] for place in places)
        if (client := current_client()) is None:
            spool = TableSpool()
            for table in tables:
                spool.add(table)
            parts = [delayed(_read)(spool, n, with_nulls, start) for n, start in enumerate(starts)]
        elif workers := workers_of(client, token, session.size):
            parts = _fetched(client, workers, places, with_nulls, starts)
        else:
            parts = [
                client.scatter(to_frame(table, with_nulls, start), hash=False)
                for table, start in zip(tables, starts, strict=True)
            ]
        return _of_parts(parts, meta, divisions)


@contextlib.contextmanager
def _transfer(session: Session, name: str) -> Iterator[str]:
    """The token of depots that are closed at the end."""
    if not isinstance(session, Session):
        raise TypeError(f"session must be a spanmem.Session, not a {type(session).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"name is a key of ctx.state, and must be a string, not {name!r}")
    token = uuid.uuid4().hex
    try:
        yield token
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the session may have ended
            session.run(staging.close_depot, token)
        raise
    session.run(staging.close_depot, token)


def _fetched(
    client: Client,
    workers: list[str],
    places: list[StagedPartition],
    with_nulls: Collection[str],
    starts: list[int],
) -> list["Future[Any]"]:
    futures = []
    for place, start in zip(places, starts, strict=True):
        key = f"get-{place.token}-{start}"
        futures.append(submit_to(client, workers[place.rank], key, _get, place, with_nulls, start))
    for future in as_completed(futures):
        if future.status != "finished":
            future.result()
    return futures


def _get(place: StagedPartition, with_nulls: Collection[str], first_row: int) -> pd.DataFrame:
    return to_frame(staging.get(place), with_nulls, first_row)


def _read(
    spool: TableSpool, number: int, with_nulls: Collection[str], first_row: int
) -> pd.DataFrame:
    return to_frame(spool.read(number), with_nulls, first_row)


def _of_parts(
    parts: list[Any], meta: pd.DataFrame, divisions: tuple[int, ...] | None
) -> dd.DataFrame:
    frame: dd.DataFrame = dd.from_delayed(parts, meta, divisions, verify_meta=False)
    return frame
