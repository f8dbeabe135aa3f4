import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tpch_sql import SQL, check
from examples.tpch import QUERIES, TABLES, read
from spanmem.cli import tpch
from tests import plans


def output_of(example, device, *arguments):
    command = [sys.executable, Path(__file__).parents[1] / "examples" / example, *arguments]
    return subprocess.check_output(command, env=os.environ | {"SPANMEM_DEVICE": device}, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not tpch.generator():
        pytest.skip("tpchgen-cli is not installed")
    tpch.make(folder := tmp_path_factory.mktemp("tpch"), 0.05)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("operator_budget", [None, 1 << 18])
def test_tpch_against_duckdb(session, folder, name, operator_budget):
    def job(ctx):
        with plans.cramped(ctx, operator_budget):
            return QUERIES[name](read(folder)).collect(root=0)

    tables = ", ".join(f"{table} as (from '{folder}/{table}.parquet')" for table in TABLES)
    check(session.run(job)[0], plans.ask(f"with {tables} {SQL[name]}"))


@pytest.mark.slow
def test_tpch_as_a_script(device, folder):
    assert "'o_orderpriority': '1-URGENT'" in output_of("tpch.py", device, folder)


def test_shuffle(device):
    assert output_of("shuffle.py", device) == "1000\n"


@pytest.mark.slow
def test_network(device):
    assert output_of("network.py", device) == "{0: 2.0, 1: 2.0, 2: 2.0, 3: 2.0}\n"
