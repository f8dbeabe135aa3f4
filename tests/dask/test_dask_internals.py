"""The private names of Dask that spanmem uses still mean what it takes them to mean."""

import dask.dataframe as dd
import pandas as pd
import pytest

from spanmem.dask._expressions import dask_internals

ADVICE = "Dask has changed a private name; update spanmem/dask/_expressions/dask_internals.py"


@pytest.mark.parametrize(
    "hook",
    [
        "_defaults",
        "_divisions",
        "_layer",
        "_meta",
        "_name",
        "_parameters",
        "_simplify_up",
        "rewrite",
        "substitute",
        "substitute_parameters",
        "unique_partition_mapping_columns_from_shuffle",
    ],
)
def test_expressions_have_the_hooks_that_ours_override_or_call(hook):
    assert hasattr(dask_internals.Expr, hook), ADVICE


def test_an_expression_gives_its_meta_name_and_tasks():
    frame = dd.from_pandas(pd.DataFrame({"a": range(4), "b": 0.5}), npartitions=2)
    projection = frame[["a"]].expr
    assert isinstance(projection, dask_internals.Projection), ADVICE
    assert dask_internals.meta_of(projection).dtypes.to_dict() == {"a": "int64"}, ADVICE
    name = dask_internals.name_of(projection)
    assert set(dask_internals.tasks_of(projection)) == {(name, 0), (name, 1)}, ADVICE
    assert dask_internals.new_collection(projection).compute()["a"].tolist() == [0, 1, 2, 3], ADVICE
