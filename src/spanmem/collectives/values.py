"""Collectives on small Python values."""

import pickle
from typing import TypeVar

import cloudpickle

from spanmem.context import Context, resolve

_Value = TypeVar("_Value")


def barrier(ctx: Context | None = None) -> None:
    """Return once every rank has called this."""
    resolve(ctx)._comm.exchange("barrier()", None)


def all_gather(value: _Value, ctx: Context | None = None) -> list[_Value]:
    """Every rank's value, in rank order. Values are pickled, and lie outside the budgets."""
    gathered = resolve(ctx)._comm.exchange("all_gather()", cloudpickle.dumps(value))
    return [pickle.loads(item) for item in gathered]
