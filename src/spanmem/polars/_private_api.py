"""Reaches the optimised plan, which is no part of Polars' public API.

Every private name of Polars that opens a plan is used here. The views of the plan's nodes are read
in _translation/, expressions.py and literals.py.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import polars as pl

from spanmem.errors import Unsupported

PLAN_VERSION = 16
POLARS_RELEASE = "2.2"

_Result = TypeVar("_Result")
_GENERATED_NAME = re.compile(r"_POLARS_TMP_(?:SQL_)?\d+")
_VALIDATED_JOIN = re.compile(
    r'label="in-memory-join\\nleft_on:\\n(?!\\nright_on).*\\nhow: (?:INNER|LEFT|FULL)'
)
_EAGER_MODULES = ("polars.dataframe.", "polars.series.")


def version_error(found: str) -> ImportError:
    """Return the error for a Polars whose plans cannot be read."""
    return ImportError(
        f"spanmem reads the plans of Polars {POLARS_RELEASE}, but found {found}; "
        f"run pip install 'polars=={POLARS_RELEASE}.*'"
    )


@dataclass(frozen=True)
class Column:
    """Takes the place of Polars' view of a column, to give it another name."""

    name: str


class PolarsPlan:
    """A cursor over Polars' optimised plan. It is valid only inside `read_plan`.

    Polars numbers the columns that it generates with a counter of the process. Here they are
    numbered from 0, so that a query has the same plan each time and on every rank.
    """

    def __init__(self, traverser: Any, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> None:
        self.root: int = traverser.get_node()
        self._traverser = traverser
        self._lf = lf
        self._flags = flags
        self._generated: dict[str, str] = {}

    def move_to(self, node: int) -> None:
        """Choose the node that the other methods describe, and whose columns expressions read."""
        self._traverser.set_node(node)

    def view(self) -> Any:
        try:
            return self._traverser.view_current_node()
        except (NotImplementedError, ValueError) as error:
            raise Unsupported(f"a step that Polars' plan does not show ({error})") from None

    def inputs(self) -> list[int]:
        return list(self._traverser.get_inputs())

    def schema(self) -> dict[str, Any]:
        """Return the dtype of each column, under the name that Polars gave it."""
        return dict(self._traverser.get_schema())

    def column_names(self) -> list[str]:
        return list(map(self.stable_name, self._traverser.get_schema()))

    def stable_name(self, name: str) -> str:
        """Return the name that a column has in our plan."""
        return _GENERATED_NAME.sub(self._renumbered, name) if "_POLARS_TMP_" in name else name

    def _renumbered(self, match: re.Match[str]) -> str:
        return self._generated.setdefault(match[0], f"_POLARS_TMP_{len(self._generated)}")

    def view_expression(self, node: int) -> Any:
        viewed = self._traverser.view_expression(node)
        return Column(self.stable_name(viewed.name)) if kind_of(viewed) == "Column" else viewed

    def get_dtype(self, node: int) -> Any:
        return self._traverser.get_dtype(node)

    @cached_property
    def text(self) -> str:
        """The plan as ``LazyFrame.explain`` shows it."""
        return self._lf.explain(optimizations=self._flags, engine="in-memory")

    @cached_property
    def validates_a_join(self) -> bool:
        """Whether any join was given ``validate=``, which the view of a join leaves out.

        Polars' streaming engine hands just those joins on equal keys to its other engine.
        """
        physical_plan = self._lf._ldf.to_dot_streaming_phys(False)
        return bool(_VALIDATED_JOIN.search(physical_plan))


def kind_of(viewed: Any) -> str:
    """Return the name of the class of a node's or an expression's view."""
    return type(viewed).__name__


def as_frame(viewed_frame: Any) -> pl.DataFrame:
    """Wrap a frame that lies in a plan, without copying it."""
    return pl.DataFrame._from_pydf(viewed_frame)


def read_plan(
    lf: pl.LazyFrame, flags: pl.QueryOptFlags, read: Callable[[PolarsPlan], _Result]
) -> _Result:
    """Have Polars optimise a query, and return what ``read`` makes of the plan. Nothing is run.

    The plan comes through the callback of ``collect``, which is then abandoned. Polars' ``visit``
    would hold the GIL, and so hang wherever planning calls Python on another thread.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []
    # Common subexpressions are found when a pipeline is compiled, and Polars' own are columns of
    # differing lengths.
    flags = flags.__copy__().update(comm_subexpr_elim=False)

    def read_and_abandon(traverser: Any, *timing: object) -> None:
        try:
            major, minor = traverser.version()
            if major != PLAN_VERSION:
                raise version_error(f"Polars {pl.__version__}, with plans of {major}.{minor}")
            results.append(read(PolarsPlan(traverser, lf, flags)))
        except BaseException as error:  # Polars would turn it into text.
            errors.append(error)
        raise RuntimeError("the plan is not to be run")

    try:
        lf._ldf.with_optimizations(flags._pyoptflags).collect("in-memory", read_and_abandon)
    except pl.exceptions.ComputeError:
        if not (results or errors):
            raise
    if errors:
        raise errors.pop()
    return results.pop()


def is_eager_call(flags: pl.QueryOptFlags) -> bool:
    """Say whether a method of a `DataFrame` or a `Series` is collecting a query of its own.

    A few of them follow the engine affinity, and differ from a user's call only by their caller.
    """
    frame: Any = sys._getframe()
    modules = []
    while frame and frame.f_globals.get("__name__", "").startswith(("spanmem.polars", "polars.")):
        modules.append(frame.f_globals["__name__"])
        frame = frame.f_back
    return flags._pyoptflags.eager or any(name.startswith(_EAGER_MODULES) for name in modules)
