"""Row groups are ruled out only by statistics that can be trusted."""

import math
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from spanmem.io.listing.file_listing import find_files
from spanmem.io.opening import open_parquet
from spanmem.io.parquet.metadata.footer import read_footer
from spanmem.io.parquet.metadata.statistics import statistics_of
from spanmem.io.predicates.literals import exact_values, kind_of
from tests.io.sources import read_all

field = pc.field


def check_claims(path):
    """Hold each claim against the rows that pyarrow reads, and return the number of bounds."""
    footer, file, bounded = read_footer(find_files(path).files[0]), pq.ParquetFile(path), 0
    groups = [file.read_row_group(number) for number in range(file.num_row_groups)]
    for column, stored in enumerate(footer.schema):
        for known, group in zip(statistics_of(footer, column), groups, strict=True):
            values = group[column].combine_chunks()
            assert known.may_have_nulls or not values.null_count, (path, stored)
            assert known.may_have_values or values.null_count == len(values), (path, stored)
            if known.bounds and kind_of(stored.type):
                low, high = known.bounds
                assert not any(v < low or v > high for v in exact_values(values)), (path, stored)
                bounded += 1
    return bounded


def test_the_claims_of_public_files_are_true(public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert sum(map(check_claims, paths)) > 100


@pytest.mark.slow
def test_a_filter_finds_the_extremes_of_public_files(ctx, public_data):
    for path in sorted((public_data / "parquet-testing").glob("*.parquet")):
        table = pq.read_table(path)
        for column in [f for f in table.schema if kind_of(f.type) and f.type != "float16"][:3]:
            extremes = pc.min_max(table[column.name])
            for filter in (field(column.name) == extremes[end] for end in ("min", "max")):
                found = read_all(ctx, open_parquet(path, [column.name], filter))
                assert len(found) == len(table.filter(filter)), (path, filter)


def test_decimals_that_an_old_writer_ordered_as_signed_bytes(ctx, public_data):
    path = public_data / "parquet-testing" / "fixed_length_decimal.parquet"
    assert len(read_all(ctx, open_parquet(path, filter=field("value") == Decimal("1.00")))) == 1


@pytest.mark.filterwarnings("ignore:.*fastparquet")
@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb", "fastparquet"])
def test_the_claims_of_other_writers_are_true(tmp_path, writer):
    path = str(tmp_path / "a.parquet")
    table = pa.table(
        {
            "i": [-5, 3, None],
            "u": pa.array([1, 2**63 + 1, 5], pa.uint64()),
            "f": [math.nan, -0.0, 2.0],
            "s": ["a", "é" * 3000, None],
            "t": pa.array([-1, 5, 7], pa.timestamp("us")),
            "d": pa.array([Decimal("-1.5"), Decimal("1.28"), Decimal(1)], pa.decimal128(30, 2)),
        }
    )
    if writer == "pyarrow":
        pq.write_table(table, path)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(path)
    elif writer == "duckdb":
        duckdb.from_arrow(table).write_parquet(path)
    else:
        table.drop_columns("d").to_pandas().to_parquet(path, engine="fastparquet", stats=True)
    assert check_claims(path) >= 2


def rewritten(path, old, new):
    """Replace some bytes of a file's footer."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = data[start:-8]
    assert old in footer
    footer = new.join(footer.rsplit(old, 1))
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def named(writer):
    return bytes([len(writer)]) + writer.encode()


WRITER = named(f"parquet-cpp-arrow version {pa.cpp_version}")
TYPE_ORDER = b"\x19\x1c\x1c\x00\x00"


@pytest.mark.parametrize(
    ("values", "old", "new"),
    [
        (pa.array(["5"]), TYPE_ORDER, b""),
        (pa.array(["5"]), TYPE_ORDER, b"\x19\x1c\x9c\x00\x00"),
        (pa.array([5], pa.uint32()), TYPE_ORDER, b""),
        (pa.array([5], pa.decimal128(30)), WRITER, named("parquet-cpp version 1.5.1-SNAPSHOT")),
        (pa.array(["5"]).dictionary_encode(), WRITER, named("parquet-cpp-arrow version 10.0.1")),
        (pa.array([5, 7]), (5).to_bytes(8, "little"), (6).to_bytes(8, "little")),
    ],
    ids=["no order", "unknown order", "unsigned", "old decimals", "old dictionary", "two minima"],
)
def test_statistics_in_doubt_rule_nothing_out(tmp_path, values, old, new):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"c": values}), path)
    filter = field("c") == ("9" if isinstance(values[0].as_py(), str) else 9)
    assert not open_parquet(path, filter=filter).plan.row_groups
    rewritten(path, old, new)
    assert open_parquet(path, filter=filter).plan.row_groups


def test_a_decimal_that_is_read_as_a_float_is_found_as_one(ctx, tmp_path):
    pq.write_table(pa.table({"c": [Decimal("0.1")]}), tmp_path / "a.parquet")
    source = open_parquet(tmp_path, filter=field("c") == 0.1, schema={"c": pa.float64()})
    assert read_all(ctx, source).to_pydict() == {"c": [0.1]}


def test_spark_timestamps_that_no_unit_holds_are_refused(tmp_path):
    far, fine = pa.array([2**57], pa.timestamp("us")), pa.array([1], pa.timestamp("ns"))
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"far": far, "fine": fine}), path, use_deprecated_int96_timestamps=True)
    with pytest.raises(ValueError, match="need nanoseconds"):
        open_parquet(path)
    assert open_parquet(path, ["far"]).schema.types == [far.type]
    assert open_parquet(path, ["fine"]).schema.types == [fine.type]
