"""Which of a folder's files are data: other tools' markers, and tables that have a log."""

import pytest

import spanmem as sm
from tests.io.folders import parquet, put

PART = parquet(k=[1])


def test_empty_markers_are_passed_over_but_an_empty_part_is_damage(ctx, anywhere):
    markers = dict.fromkeys(["SUCCESS", "done.flag", "y=1_$folder$", "y=1/_SUCCESS"], b"")
    put(anywhere, anywhere.root, markers | {"y=1/a.parquet": PART})
    assert sm.read_parquet(anywhere.root, filesystem=anywhere.given).count() == 1
    put(anywhere, anywhere.root, {"y=1/b.snappy.parquet": b""})
    with pytest.raises(sm.DamagedData, match=r"b\.snappy\.parquet is cut off"):
        sm.read_parquet(anywhere.root, filesystem=anywhere.given)


@pytest.mark.parametrize(
    ("name", "log", "data"),
    [
        ("a Delta", "_delta_log/0.json", "y=1"),
        ("a Hudi", ".hoodie/hoodie.properties", "y=1"),
        ("an Iceberg", "metadata/v1.metadata.json", "data/y=1"),
    ],
)
def test_a_table_with_a_log_is_refused_unless_its_files_are_named(ctx, anywhere, name, log, data):
    root, part = anywhere.root, f"t/{data}/a.parquet"
    put(anywhere, root, {f"t/{log}": b"{}", part: PART, "plain.parquet": PART})
    for path in ("t", "", "t/**/*.parquet", f"t/{data}", f"t/{data}/*.parquet"):
        with pytest.raises(ValueError, match=f"/t is {name} table"):
            sm.read_parquet(f"{root}/{path}", filesystem=anywhere.given)
    for path in ([f"{root}/{part}"], f"{root}/*.parquet"):
        assert sm.read_parquet(path, filesystem=anywhere.given).count() == 1


def test_a_real_delta_table_is_refused(ctx, public_data):
    with pytest.raises(ValueError, match="delta_table is a Delta table"):
        sm.read_parquet(public_data / "ordinary" / "delta_table")
