"""Count distinct users across two ranks, in budgets too small for the rows."""

import numpy as np
import pyarrow as pa

import spanmem as sm


def count_users(ctx: sm.Context) -> int:
    rng = np.random.default_rng(ctx.rank)
    with sm.Shuffler(partitions=32) as shuffler:
        for _ in range(10):
            visits = pa.table({"user": rng.integers(0, 1000, 1_000_000)})
            shuffler.insert(sm.Table.from_arrow(visits), on=["user"])
        shuffler.finish()
        users = 0
        for partition in shuffler.local_partitions:  # all of a user's rows are in one
            rows = pa.concat_tables(piece.to_arrow() for piece in shuffler.extract(partition))
            users += len(rows["user"].unique())
    return users


print(sum(sm.run(count_users, ranks=2, device_memory="32MiB", host_memory="32MiB")))  # 1000
