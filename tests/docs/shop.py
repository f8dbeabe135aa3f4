"""The files that the README's first program and command read, and what they should write."""

import pyarrow as pa
import pyarrow.parquet as pq

ORDERS = pa.table({"user": [1, 2, 1, 3, 2], "price": [20.0, 5.0, 30.0, 11.0, 40.0]})
REPORT = {"user": [3, 2, 1], "total": [11.0, 40.0, 50.0], "name": ["Cy", "Bo", "Al"]}
LINEITEM = pa.table(
    {"l_orderkey": [i // 4 for i in range(4000)], "l_comment": list(map(str, range(4000)))}
)


def stock(folder):
    pq.write_table(ORDERS, folder / "orders.parquet")
    (folder / "users.csv").write_text("user,name\n1,Al\n2,Bo\n3,Cy\n")
    pq.write_table(LINEITEM, folder / "lineitem.parquet", row_group_size=1000)


def check_report(folder):
    assert pq.read_table(folder / "report").to_pydict() == REPORT


def check_shuffled(folder, table=LINEITEM, key="l_orderkey", partitions=32):
    parts = [pq.read_table(path) for path in sorted(folder.glob("part-*.parquet"))]
    assert len(parts) == partitions
    assert pa.concat_tables(parts).sort_by(key) == table.sort_by(key)
    assert sum(len(part[key].unique()) for part in parts) == len(table[key].unique())
