"""Prints the seconds from the first import to the answer of a query, and then the answer.

The arguments are the device, the file of lineitem and the query.
"""

import sys
import time


def main() -> None:
    device, lineitem, text = sys.argv[1:]
    start = time.perf_counter()
    import polars as pl

    import spanmem as sm

    make_engine = sm.polars.Engine
    imported = time.perf_counter()
    with make_engine(ranks=1, fallback=False, device=device) as engine:
        started = time.perf_counter()
        query = pl.SQLContext(lineitem=pl.scan_parquet(lineitem)).execute(text)
        answer = query.collect(engine=engine)
        end = time.perf_counter()
    heavy = [name for name in ("numba", "pandas", "torch") if name in sys.modules]
    steps = f"importing {imported - start:.2f} s, the engine {started - imported:.2f} s"
    print(f"{steps}, the query {end - started:.2f} s; loaded {heavy}", file=sys.stderr)
    print(end - start)
    print(answer.write_csv())


if __name__ == "__main__":
    main()
