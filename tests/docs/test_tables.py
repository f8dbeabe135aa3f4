"""The pages on datasets, files, shuffles and formats."""

import importlib
import json
import re
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.docs import shop
from tests.docs.snippet import only_checks, shows

exhaustive = pytest.mark.exhaustive


@exhaustive
@shows("README.md", 'write_parquet("report")')
def test_the_first_program(snippet):
    shop.stock(snippet.folder)
    snippet.script()
    shop.check_report(snippet.folder)


@exhaustive
@shows("README.md", "spanmem doctor")
def test_the_first_commands(snippet):
    shop.stock(snippet.folder)
    output = snippet.swap({"pip install": "# pip install"}).shell()
    assert f"{snippet.device} ranks shuffled a table" in output
    shop.check_shuffled(Path("out"))


@exhaustive
@shows("performance.md", "spanmem shuffle lineitem.parquet")
def test_the_measured_command(snippet):
    shop.stock(snippet.folder)
    snippet.shell()
    shop.check_shuffled(Path("out"))


@exhaustive
@shows("profiling.md", "spanmem report trace.json")
def test_profiling_the_command(snippet):
    shop.stock(snippet.folder)
    assert "The report is in trace.html" in snippet.shell()
    assert "Time by phase" in Path("trace.html").read_text()


@only_checks("profiling.md", "nsys profile", because="it needs Nsight Systems and a GPU")
def test_nsight_is_asked_for_the_ranges(block):
    assert "nvtx" in re.search(r"--trace=(\S+)", block.text)[1].split(",")


@exhaustive
@shows("performance.md", "[CASE ...]")
def test_the_benchmarks_command(snippet, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=":")
    case = next(iter(importlib.import_module("benchmarks.partition").CASES))
    snippet.swap({"[CASE ...]": case, "FILE": "found.json"}).shell()
    assert json.loads(Path("found.json").read_text())["case"] == case


@shows("datasets.md", "import spanmem as sm")
def test_a_whole_program(snippet, ctx):
    shop.stock(snippet.folder)
    Path("orders.parquet").rename("orders")
    snippet.run()
    wanted = {name: values[::-1] for name, values in shop.REPORT.items()} | {"n": [2, 1, 1]}
    assert pq.read_table("report").to_pydict() == wanted


@shows("datasets.md", "left.join(")
def test_a_join(snippet, ctx):
    sides = {"left": sm.from_arrow({"k": [1, 2]}), "other": sm.from_arrow({"k": [2], "v": [5]})}
    (joined,) = snippet.swap({" on=None": " on='k'"}).run(**sides).shown
    assert joined.collect().to_pylist() == [{"k": 2, "v": 5}]
    with pytest.raises((ValueError, TypeError), match="left_on"):
        snippet.run_signatures(**sides)


@shows("datasets.md", 'ds.group_by("a", "b")')
def test_aggregates(snippet, ctx):
    ds = sm.from_arrow({"a": [1, 1], "b": [2, 2], "price": [3, None]})
    (totals,) = snippet.run(ds=ds).shown
    assert totals.collect().to_pylist() == [{"a": 1, "b": 2, "total": 3, "n": 2}]


@shows("datasets.md", 'pl.col("price") > 10')
def test_polars_expressions(snippet, ctx):
    at = [datetime(2020, 1, day, hour) for day, hour in [(1, 3), (1, 4), (1, 5), (2, 3)]]
    ds = sm.from_arrow({"price": [5, 20, 30, 7], "at": at})
    (means,) = snippet.run(ds=ds, pl=pytest.importorskip("polars")).shown
    assert means.collect().to_pylist() == [{"day": datetime(2020, 1, 1), "m": 25.0}]


@shows("datasets.md", "[last run:")
def test_a_plan_is_explained_as_shown(snippet, pair):
    pq.write_table(pa.table({"k": np.arange(100_000) % 10, "v": np.ones(100_000)}), "left", 50_000)
    pq.write_table(pa.table({"k": [1]}), "right")

    def job(ctx):
        left, right = (sm.read_parquet(snippet.folder / name) for name in ("left", "right"))
        totals = left.join(right, on="k").group_by("k").agg(n=("v", "sum"))
        totals.collect()
        return totals.explain()

    for found, shown in zip(pair.run(job)[0].splitlines(), snippet.lines, strict=False):
        assert found.startswith(shown.rstrip("…"))


@shows("files.md", "sm.read_ipc(path")
def test_the_readers_and_the_writer(snippet, ctx):
    table = pa.table({"k": [1, 2]})
    pq.write_table(table, "parquet")
    with pa.ipc.new_file("ipc", table.schema) as writer:
        writer.write(table)
    Path("json").write_text('{"k": 1}\n{"k": 2}\n')
    Path("csv").write_text("k\n1\n2\n")
    for kind, line in zip(["parquet", "ipc", "json", "csv"], snippet.lines, strict=False):
        (ds,) = snippet.swap({snippet.text: line}).run_signatures(path=kind, options={}).shown
        assert ds.collect() == table
    snippet.swap({snippet.text: snippet.lines[4]}).run_signatures(ds=ds, folder="out")
    assert pq.read_table("out") == table and len(snippet.lines) == 5


@shows("files.md", "pc.field(")
def test_a_filter(snippet, ctx):
    days = [date(1994, 12, 31), date(1995, 1, 1)]
    pq.write_table(pa.table({"l_tax": [1, 2], "l_shipdate": days}), "lineitem")
    (ds,) = snippet.run(pc=pc, date=date).shown
    assert ds.collect().to_pydict() == {"l_tax": [1]}


@exhaustive
@shows("shuffle.md", "spanmem shuffle IN OUT")
def test_the_commands_synopsis(snippet):
    """Without what is in brackets, whose flags test_pages.py finds."""
    pq.write_table(table := pa.table({"COL": range(100)}), "IN")
    snippet.swap({snippet.text: snippet.text.partition("[")[0]}).shell()
    shop.check_shuffled(Path("OUT"), table, "COL")


@shows("shuffle.md", "polars.read_parquet")
def test_other_libraries_read_the_output(snippet, ctx):
    modules = {name: pytest.importorskip(name) for name in ("pyarrow", "dask", "duckdb", "polars")}
    pytest.importorskip("dask.dataframe")
    sm.from_arrow(shop.LINEITEM).shuffle("l_orderkey", 2).write_parquet("out")
    assert [len(found) for found in snippet.run(**modules).shown] == [4000] * 4


@shows("shuffle.md", "s.insert_parts(")
def test_a_shuffler(snippet, pair):
    def job(ctx):
        names = snippet.swap({"...": "got.append(piece)"}).run(table={"key": range(100)}, got=[])
        return [piece if isinstance(piece, bytes) else len(piece) for piece in names.got]

    first, second = pair.run(job)
    assert second.count(b"raw") == 2
    assert sum(rows for rows in first + second if rows != b"raw") == 400


def outline(value):
    """Without checksums and sizes."""
    if isinstance(value, dict):
        varying = "checksum", "footer_checksum", "bytes"
        return {name: outline(v) for name, v in value.items() if name not in varying}
    return [outline(v) for v in value] if isinstance(value, list) else value


def check_manifest(snippet, found):
    shown = json.loads("\n".join(snippet.lines))
    assert list(shown) == list(found) and outline(shown) == outline(found)


@shows("formats.md", "spanmem-partitions")
def test_an_outputs_manifest(snippet, ctx):
    sm.from_arrow({"id": [1, 2, 3]}).shuffle("id", 1).write_parquet("out")
    footer = pq.read_metadata("out/spanmem-manifest.parquet").metadata
    check_manifest(snippet, json.loads(footer[b"spanmem.manifest"]))


@shows("formats.md", "spanmem-checkpoint")
def test_a_checkpoints_manifest(snippet, ctx):
    with sm.DistTensor((3, 2), "float32") as x:
        x.save("out")
    check_manifest(snippet, json.loads(Path("out/_spanmem.json").read_text()))


@shows("formats.md", '"topology"')
def test_a_graphs_notes(snippet, ctx):
    edges = sm.from_arrow({"src": range(100), "dst": range(100), "w": [1.0] * 100})
    with sm.Graph.from_dataset(edges, weights="w", times="w", renumber=True) as g:
        g.node_attrs["x"] = sm.DistTensor((100, 1), "int8")
        g.save("out")
    check_manifest(snippet, json.loads(Path("out/_spanmem.json").read_text())["notes"])


@shows("formats.md", "fold(state, word)")
def test_the_hash(snippet, ctx):
    python = snippet.swap(
        {"fold(state": "def fold(state", "xor": "^", "each key column": "_ in [0]"}
    )
    with np.errstate(over="ignore"):
        names = python.run(digest=np.uint64, value=1 << 40, partitions=1000)
    assert names.partition == 495
    assert sm.Table.from_arrow({"k": [1 << 40]})["k"].hash().to_arrow().to_pylist() == [names.hash]


@only_checks("architecture.md", "flowchart", because="it is a drawing")
def test_the_drawing_joins_only_boxes_that_it_has(block):
    boxes = set(re.findall(r"(\w+)\[", block.text))
    bare = re.sub(r"\[.*?\]|\|.*?\|", "", block.text)
    arrows = [line for line in bare.splitlines() if "-->" in line]
    assert arrows and set(re.findall(r"\w+", " ".join(arrows))) <= boxes
