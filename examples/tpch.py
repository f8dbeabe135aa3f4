"""Five TPC-H queries.

tpchgen-cli parquet -s 1 --output-dir tpch
python examples/tpch.py tpch          # or: spanmem run -n 2 examples/tpch.py tpch
"""

import sys
from datetime import date

import spanmem as sm

TABLES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "supplier")


def revenue(t):
    return t["l_extendedprice"] * (1 - t["l_discount"])


def q1(db):
    """Pricing summary."""
    flags = "l_returnflag", "l_linestatus"
    return (
        db["lineitem"]
        .filter(lambda t: t["l_shipdate"] <= date(1998, 9, 2))
        .with_columns(net=revenue, charge=lambda t: t["net"] * (1 + t["l_tax"]))
        .group_by(*flags)
        .agg(
            sum_qty=("l_quantity", "sum"),
            sum_base_price=("l_extendedprice", "sum"),
            sum_disc_price=("net", "sum"),
            sum_charge=("charge", "sum"),
            avg_qty=("l_quantity", "mean"),
            avg_price=("l_extendedprice", "mean"),
            avg_disc=("l_discount", "mean"),
            count_order=(None, "count"),
        )
        .sort(flags)
    )


def q3(db):
    """Shipping priority."""
    day = date(1995, 3, 15)
    customers = db["customer"].filter(lambda t: t["c_mktsegment"] == "BUILDING")
    orders = (
        db["orders"]
        .filter(lambda t: t["o_orderdate"] < day)
        .join(customers, left_on="o_custkey", right_on="c_custkey", how="semi")
    )
    return (
        db["lineitem"]
        .filter(lambda t: t["l_shipdate"] > day)
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .with_columns(net=revenue)
        .group_by("l_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=("net", "sum"))
        .sort(["revenue", "o_orderdate"], descending=[True, False])
        .head(10)
    )


def q4(db):
    """Order priority checking."""
    late = db["lineitem"].filter(lambda t: t["l_commitdate"] < t["l_receiptdate"])
    return (
        db["orders"]
        .filter(lambda t: (t["o_orderdate"] >= "1993-07-01") & (t["o_orderdate"] < "1993-10-01"))
        .join(late, left_on="o_orderkey", right_on="l_orderkey", how="semi")
        .group_by("o_orderpriority")
        .agg(order_count=(None, "count"))
        .sort("o_orderpriority")
    )


def q9(db):
    """Product type profit."""
    green = db["part"].filter(lambda t: t["p_name"].like("%green%"))
    offers = (
        db["partsupp"]
        .join(green, left_on="ps_partkey", right_on="p_partkey", how="semi")
        .join(db["supplier"], left_on="ps_suppkey", right_on="s_suppkey")
        .join(db["nation"], left_on="s_nationkey", right_on="n_nationkey")
    )
    return (
        db["lineitem"]
        .join(offers, left_on=["l_partkey", "l_suppkey"], right_on=["ps_partkey", "ps_suppkey"])
        .join(db["orders"], left_on="l_orderkey", right_on="o_orderkey")
        .with_columns(
            o_year=lambda t: t["o_orderdate"].year(),
            amount=lambda t: revenue(t) - t["ps_supplycost"] * t["l_quantity"],
        )
        .group_by("n_name", "o_year")
        .agg(sum_profit=("amount", "sum"))
        .sort(["n_name", "o_year"], descending=[False, True])
    )


def q21(db):
    """Suppliers who alone were late on an order that had several."""
    nation = db["nation"].filter(lambda t: t["n_name"] == "SAUDI ARABIA")
    suppliers = db["supplier"].join(nation, left_on="s_nationkey", right_on="n_nationkey")
    finished = db["orders"].filter(lambda t: t["o_orderstatus"] == "F")

    def is_late(t):
        return t["l_receiptdate"] > t["l_commitdate"]

    suspects = (
        db["lineitem"]
        .filter(is_late)
        .join(suppliers, left_on="l_suppkey", right_on="s_suppkey")
        .join(finished, left_on="l_orderkey", right_on="o_orderkey", how="semi")
    )
    to_blame = (
        db["lineitem"]
        .join(suspects, on="l_orderkey", how="semi")
        .with_columns(late=lambda t: sm.where(is_late(t), t["l_suppkey"], None))
        .group_by("l_orderkey")
        .agg(all=("l_suppkey", "count_distinct"), late=("late", "count_distinct"))
        .filter(lambda t: (t["all"] > 1) & (t["late"] == 1))
    )
    return (
        suspects.join(to_blame, on="l_orderkey", how="semi")
        .group_by("s_name")
        .agg(numwait=(None, "count"))
        .sort(["numwait", "s_name"], descending=[True, False])
        .head(100)
    )


QUERIES = {"q1": q1, "q3": q3, "q4": q4, "q9": q9, "q21": q21}


def read(folder):
    return {name: sm.read_parquet(f"{folder}/{name}.parquet") for name in TABLES}


if __name__ == "__main__":
    with sm.init() as ctx:
        db = read(sys.argv[1])
        for name, query in QUERIES.items():
            if (result := query(db).head(3).collect(root=0)) is not None:
                print(name, *result.to_pylist(), sep="\n  ")
