"""The queries of examples/tpch.py in SQL, and how their answers are compared."""

import math

import pyarrow as pa

SQL = {
    "q1": """
        select l_returnflag, l_linestatus, sum(l_quantity) sum_qty,
            sum(l_extendedprice) sum_base_price,
            sum(l_extendedprice * (1 - l_discount)) sum_disc_price,
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) sum_charge,
            avg(l_quantity) avg_qty, avg(l_extendedprice) avg_price, avg(l_discount) avg_disc,
            count(*) count_order
        from lineitem where l_shipdate <= date '1998-09-02' group by all order by 1, 2""",
    "q3": """
        select l_orderkey, o_orderdate, o_shippriority,
            sum(l_extendedprice * (1 - l_discount)) revenue
        from customer join orders on c_custkey = o_custkey join lineitem on l_orderkey = o_orderkey
        where c_mktsegment = 'BUILDING' and o_orderdate < date '1995-03-15'
            and l_shipdate > date '1995-03-15'
        group by all order by revenue desc, o_orderdate limit 10""",
    "q4": """
        select o_orderpriority, count(*) order_count from orders
        where o_orderdate >= date '1993-07-01' and o_orderdate < date '1993-10-01' and exists (
            from lineitem where l_orderkey = o_orderkey and l_commitdate < l_receiptdate)
        group by all order by 1""",
    "q9": """
        select n_name, year(o_orderdate) o_year,
            sum(l_extendedprice * (1 - l_discount) - ps_supplycost * l_quantity) sum_profit
        from part, supplier, lineitem, partsupp, orders, nation
        where s_suppkey = l_suppkey and ps_suppkey = l_suppkey and ps_partkey = l_partkey
            and p_partkey = l_partkey and o_orderkey = l_orderkey and s_nationkey = n_nationkey
            and p_name like '%green%'
        group by all order by 1, 2 desc""",
    "q21": """
        select s_name, count(*) numwait from supplier, lineitem own, orders, nation
        where s_suppkey = own.l_suppkey and o_orderkey = own.l_orderkey and o_orderstatus = 'F'
            and own.l_receiptdate > own.l_commitdate
            and s_nationkey = n_nationkey and n_name = 'SAUDI ARABIA'
            and exists (from lineitem other
                where other.l_orderkey = own.l_orderkey and other.l_suppkey <> own.l_suppkey)
            and not exists (from lineitem other
                where other.l_orderkey = own.l_orderkey and other.l_suppkey <> own.l_suppkey
                    and other.l_receiptdate > other.l_commitdate)
        group by all order by numwait desc, s_name limit 100""",
}


def check(ours: pa.Table, theirs: pa.Table) -> None:
    """Exactly, but for the rounding of floats."""
    if ours.column_names != theirs.column_names or not len(ours) == len(theirs) > 0:
        raise AssertionError(f"the answers differ in shape:\n{ours}\n{theirs}")
    for name in ours.column_names:
        for a, b in zip(ours[name].to_pylist(), theirs[name].to_pylist(), strict=True):
            if not (math.isclose(a, b, rel_tol=1e-12) if isinstance(a, float) else a == b):
                raise AssertionError(f"the answers differ in {name}: {a} against {b}")
