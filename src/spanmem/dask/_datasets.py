"""Dask dataframes into a session's ranks, and out of them."""

import contextlib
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

from spanmem.dask import _depot
from spanmem.dask._arrow import column_names, common_schema, to_frame, to_table
from spanmem.dask._beside import current_client, submit_to, workers_of
from spanmem.dask._depot import Place
from spanmem.dask._operations import checked_meta
from spanmem.dask._spool import Spool
from spanmem.launch.session import Session


def to_dataset(session: Session, ddf: dd.DataFrame, name: str) -> None:
    """Compute a dataframe, and make its rows, in order, the `Dataset` at ``ctx.state[name]``.

    Each rank gets a run of partitions, which spill under its budgets. Named index levels become
    columns. If this raises, ``ctx.state`` is as it was.
    """
    column_names(checked_meta(ddf, "ddf"))
    with _transfer(session, name) as token:
        session.run(_depot.open_depot, token)
        tables = [delayed(to_table)(part) for part in ddf.to_delayed()]
        places = [Place(token, n * session.size // len(tables), n) for n in range(len(tables))]

        def send(place: Place, table: Any) -> Any:
            return session.run(_depot.put_on, place, table)[place.rank]

        if (client := current_client()) is None:
            sends = map(delayed(send, pure=False), places, tables)
            # Other processes could not reach the session.
            local = "threads" if dask.config.get("scheduler", None) == "processes" else None
            receipts = list(compute(*sends, scheduler=local))
        elif workers := workers_of(client, token, session.size):
            puts = [
                submit_to(client, workers[p.rank], f"put-{token}-{p.number}", _depot.put, p, table)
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
        session.run(_depot.make_dataset, token, common_schema(schemas), name)


def from_dataset(session: Session, name: str) -> dd.DataFrame:
    """A dataframe with a copy of the rows, in order, of the `Dataset` at ``ctx.state[name]``.

    The dataset's plan runs now, and the session may be closed afterwards. The copy lies on the
    current Dask client's workers, or with no client in a temporary file.
    """
    with _transfer(session, name) as token:
        stocks = session.run(_depot.stock_dataset, token, name)
        with_nulls = frozenset().union(*(stock.with_nulls for stock in stocks))
        meta = clear_known_categories(to_frame(stocks[0].schema.empty_table(), with_nulls))
        places = [
            Place(token, r, n) for r, stock in enumerate(stocks) for n in range(stock.partitions)
        ]
        if not places:
            empty = to_frame(stocks[0].schema.empty_table(), with_nulls)
            return _of_parts([delayed(empty)], meta)
        tables = (session.run(_depot.take_from, place)[place.rank] for place in places)
        if (client := current_client()) is None:
            spool = Spool()
            for table in tables:
                spool.add(table)
            read = delayed(_read)
            return _of_parts([read(spool, n, with_nulls) for n in range(len(places))], meta)
        if workers := workers_of(client, token, session.size):
            return _of_parts(_fetched(client, workers, places, with_nulls), meta)
        frames = (to_frame(table, with_nulls) for table in tables)
        return _of_parts([client.scatter(frame, hash=False) for frame in frames], meta)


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
            session.run(_depot.close_depot, token)
        raise
    session.run(_depot.close_depot, token)


def _fetched(
    client: Client, workers: list[str], places: list[Place], with_nulls: Collection[str]
) -> list["Future[Any]"]:
    futures = [
        submit_to(client, workers[place.rank], f"get-{place.token}-{n}", _get, place, with_nulls)
        for n, place in enumerate(places)
    ]
    for future in as_completed(futures):
        if future.status != "finished":
            future.result()
    return futures


def _get(place: Place, with_nulls: Collection[str]) -> pd.DataFrame:
    return to_frame(_depot.get(place), with_nulls)


def _read(spool: Spool, number: int, with_nulls: Collection[str]) -> pd.DataFrame:
    return to_frame(spool.read(number), with_nulls)


def _of_parts(parts: list[Any], meta: pd.DataFrame) -> dd.DataFrame:
    frame: dd.DataFrame = dd.from_delayed(parts, meta, verify_meta=False)
    return frame
