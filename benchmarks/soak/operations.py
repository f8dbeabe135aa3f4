"""What the ranks do, and how pyarrow or NumPy checks it in the calling process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import spanmem as sm
from benchmarks.soak import require, tables
from spanmem.io.listing.manifest import PARQUET_NAME, Manifest


@dataclass(frozen=True)
class Operation:
    """All that it does follows from its fields. A rank brings about ``nbytes``."""

    seed: int
    ranks: int
    nbytes: int
    folder: Path

    def __str__(self) -> str:
        return f"{type(self).__name__} of {self.nbytes >> 20} MiB a rank, from seed {self.seed}"

    def inputs(self, rank: int) -> Any:
        return tables.share(self.seed, 0, rank, self.ranks, self.rows)

    def run(self, ctx: sm.Context, inputs: Any) -> Any:
        raise NotImplementedError

    def check(self, results: list[Any]) -> None:
        raise NotImplementedError

    def check_remains(self) -> None:
        """After it was cut short."""

    @property
    def rows(self) -> int:
        return self.nbytes // tables.ROW_BYTES

    def pick(self, *choices: Any) -> Any:
        return choices[
            np.random.default_rng([self.seed, *repr(choices).encode()]).choice(len(choices))
        ]

    def whole(self, side: int = 0) -> pa.Table:
        return tables.whole(self.seed, side, self.ranks, self.rows)


def _require_equal(found: pa.Table, wanted: pa.Table) -> None:
    require(len(found) == len(wanted), f"{len(found):,} rows in place of {len(wanted):,}")
    require(found.schema == wanted.schema, f"the schema is\n{found.schema}\nnot\n{wanted.schema}")
    for name in wanted.column_names:
        require(found[name].equals(wanted[name]), f"wrong values in column {name!r}")


def _require_partitions(parts: list[pa.Table], wanted: pa.Table) -> None:
    for part in parts:
        require((np.diff(part["row"].to_numpy()) > 0).all(), "a partition is out of order")
    _require_equal(pa.concat_tables(parts).sort_by("row"), wanted)
    keys = sum(len(part["key"].unique()) for part in parts)
    require(keys == len(wanted["key"].unique()), "a key is in several partitions")


class Shuffle(Operation):
    def run(self, ctx: sm.Context, inputs: pa.Table) -> list[pa.Table]:
        with sm.Shuffler(self.pick(1, 7, 32, 300), self.pick("round_robin", "contiguous")) as s:
            step = self.rows // self.pick(1, 5, 20)
            for start in range(0, len(inputs) + 1, step):
                s.insert(inputs[start : start + step], on=["key"])
            s.finish()
            return [
                pa.concat_tables(t.to_arrow() for t in s.extract(p)) for p in s.local_partitions
            ]

    def check(self, results: list[list[pa.Table]]) -> None:
        _require_partitions([part for parts in results for part in parts], self.whole())


class Write(Operation):
    """A shuffle into files, which replace those of the last time that it ran."""

    def run(self, ctx: sm.Context, inputs: pa.Table) -> None:
        rows = sm.from_arrow(inputs, replicated=False).shuffle("key", self.pick(3, 16))
        rows.write_parquet(self.folder / "output", overwrite=True)

    def check(self, results: list[None]) -> None:
        output = self.folder / "output"
        manifest = output / PARQUET_NAME
        require(manifest.exists(), "the output has no manifest")
        files = [output / part.name for part in Manifest.read(output).files]
        require({*output.iterdir()} == {manifest, *files}, "the output's files are not as listed")
        wanted = self.whole()
        _require_partitions([pq.read_table(file, schema=wanted.schema) for file in files], wanted)

    def check_remains(self) -> None:
        if (self.folder / "output").exists():
            self.check([])


class Join(Operation):
    """The right side is broadcast if it is small. Else both are shuffled, and split again."""

    def inputs(self, rank: int) -> list[pa.Table]:
        sides = [tables.share(self.seed, s, rank, self.ranks, self.rows // 2) for s in (0, 1)]
        right = sides[1][: self.pick(self.rows // 200, self.rows, self.rows)]
        return [sides[0], right.rename_columns([f"right_{name}" for name in right.column_names])]

    @property
    def how(self) -> str:
        return self.pick("inner", "left", "right", "full", "semi", "anti")

    def run(self, ctx: sm.Context, inputs: list[pa.Table]) -> pa.Table | None:
        left, right = (sm.from_arrow(side, replicated=False) for side in inputs)
        joined = left.join(right, how=self.how, left_on="key", right_on="right_key")
        return joined.collect(root=self.pick(*range(self.ranks)))

    def check(self, results: list[pa.Table | None]) -> None:
        (found,) = (table for table in results if table is not None)
        left, right = map(pa.concat_tables, zip(*map(self.inputs, range(self.ranks)), strict=True))
        sides = {"row": left} | ({} if self.how in ("semi", "anti") else {"right_row": right})
        how = {"inner": "inner", "semi": "left semi", "anti": "left anti"}.get(self.how)
        # pyarrow's join carries no nested columns.
        pairs = left.select([0, 1]).join(
            right.select([0, 1]), "key", "right_key", how or f"{self.how} outer", use_threads=False
        )
        order = [(name, "ascending") for name in sides]
        pairs, wanted = pairs.sort_by(order), {}
        for name, side in sides.items():
            taken = side.take(pc.index_in(pairs[name], side[name]))
            wanted |= zip(taken.column_names, taken.columns, strict=True)
        _require_equal(found.sort_by(order), pa.table(wanted))


class AllGather(Operation):
    def inputs(self, rank: int) -> pa.Table:
        return tables.share(self.seed, 0, rank, self.ranks, self.rows // self.ranks)

    def run(self, ctx: sm.Context, inputs: pa.Table) -> pa.Table:
        with sm.AllGather() as gathering:
            step = self.rows // self.ranks // self.pick(1, 6)
            for start in range(0, len(inputs) + 1, step):
                gathering.insert(sm.Table.from_arrow(inputs[start : start + step]))
            gathering.finish()
            return pa.concat_tables(table.to_arrow() for _, table in gathering)

    def check(self, results: list[pa.Table]) -> None:
        wanted = pa.concat_tables(map(self.inputs, range(self.ranks)))
        for found in results:
            _require_equal(found, wanted)


class Gather(Operation):
    """Ranks scatter rows all over a tensor, and gather some of them often and others never."""

    CALLS = 32

    @property
    def shape(self) -> tuple[int, int]:
        width = self.pick(3, 16, 100)
        return self.nbytes * self.ranks // (4 * width + 64), width

    def values(self, ids: np.ndarray) -> np.ndarray:
        mixed = (ids[:, None] * 101 + np.arange(self.shape[1]) + self.seed) * 0x5851F42D4C957F2D
        return (mixed >> 32).astype(np.int32)

    def is_written(self, ids: np.ndarray) -> np.ndarray:
        return (ids >= 0) & (ids % 10 > 0)

    def inputs(self, rank: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The ids of each write and of each read."""
        rows, rng = self.shape[0], np.random.default_rng([self.seed, rank, 1])
        written = np.random.default_rng(self.seed).permutation(rows)[rank :: self.ranks]
        read = (rng.random(rows // self.ranks) ** 3 * rows).astype(np.int64) - 1
        both = written[self.is_written(written)], read
        return tuple(np.array_split(ids, self.CALLS) for ids in both)

    def run(self, ctx: sm.Context, inputs: Any) -> np.ndarray:
        layout = self.pick("auto", "chunked", "distributed", "hierarchy")
        scope, back = self.pick(None, "device", "all"), self.pick(False, True)
        cache = scope and sm.Cache(ctx.memory.host_budget // 16, scope=scope, write_back=back)
        with sm.DistTensor(self.shape, "int32", layout, self.pick("auto", "disk"), cache) as x:
            for ids in inputs[0]:
                x.scatter(ids, self.values(ids))
            sm.barrier()  # a rank may write a chunked tensor alone
            return np.concatenate([x.gather(ids) for ids in inputs[1]])

    def check(self, results: list[np.ndarray]) -> None:
        for rank, found in enumerate(results):
            ids = np.concatenate(self.inputs(rank)[1])
            wanted = self.values(ids) * self.is_written(ids)[:, None]
            require(np.array_equal(found, wanted), f"rank {rank} gathered wrong rows")


class Lookup(Gather):
    """The same by keys, in a store that moves down the tiers as it grows."""

    def run(self, ctx: sm.Context, inputs: Any) -> np.ndarray:
        with sm.KVStore(self.shape[1], "int32") as store:
            for ids in inputs[0]:
                store.put(ids * 0x5851F42D4C957F2D, self.values(ids))
            return np.concatenate([store.get(ids * 0x5851F42D4C957F2D)[0] for ids in inputs[1]])


KINDS = [Shuffle, Join, Gather, Write, AllGather, Lookup]
