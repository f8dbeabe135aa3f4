import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.store.file_checks import (
    check,
    check_and_close,
    check_no_drafts,
    once,
    refused,
    sample,
    tensor_of,
)

DATA = np.random.default_rng(0).normal(size=(101, 6)).astype("float32")
IDS = np.random.default_rng(0).permutation(101)
TABLE = pa.table(
    {
        "id": IDS,
        "small": DATA[:, 0],
        "whole": np.arange(101, dtype="int16"),
        "lists": DATA.tolist(),
        "fixed": pa.FixedSizeListArray.from_arrays(DATA.ravel(), 6),
        "nested": DATA.reshape(-1, 2, 3).tolist(),
        "flags": (DATA > 0).tolist(),
        "text": ["a"] * 101,
        "null": [1] * 100 + [None],
        "hole": [[1, 2]] * 100 + [[1, None]],
        "absent": [[1, 2]] * 100 + [None],
        "ragged": [[1, 2]] * 99 + [[1], [1, 2, 3]],
    }
)
CHOICES = [
    ("small", None, DATA[:, 0]),
    (["small"], None, DATA[:, :1]),
    (["whole", "small"], None, np.stack([np.arange(101, dtype="f4"), DATA[:, 0]], 1)),
    ("lists", "float32", DATA),
    (["fixed"], "float16", DATA.astype("f2")),
    ("nested", None, DATA.astype("f8").reshape(-1, 2, 3)),
    ("flags", None, DATA > 0),
]
FAULTS = [
    ("missing", KeyError, "no column 'missing'"),
    ("text", TypeError, "'text' .* is string"),
    (["small", "lists"], TypeError, "name it alone"),
    ("null", ValueError, "'null' .* has a null"),
    ("hole", ValueError, "'hole' .* has a null"),
    ("absent", ValueError, "'absent' .* has a null"),
    ("ragged", ValueError, "a list of 2 values and one of 1"),
]


def write_table(folder):
    (folder / "day=1").mkdir(parents=True)
    for name, rows in ("2", TABLE[:30]), ("9", TABLE[:0]), ("10", TABLE[30:]):
        pq.write_table(rows, folder / "day=1" / f"{name}.parquet", row_group_size=17)
    return folder


def test_npy_in_any_order_of_bytes_and_axes(session, tmp_path):
    cube, halves = DATA.reshape(-1, 2, 3), sample((9, 2), "bfloat16")
    runs = [cube[:10], cube[:0], cube[10:60].astype(">f4"), np.asfortranarray(cube[60:])]
    paths = [tmp_path / f"{index}.npy" for index in range(4)]
    for path, run in zip(paths, runs, strict=True):
        np.save(path, run)
    np.save(tmp_path / "halves.npy", halves)

    def job(ctx):
        check_and_close(sm.DistTensor.from_npy(paths, "float64"), cube.astype("f8"))
        check_and_close(sm.DistTensor.from_npy(paths[1]), cube[:0])
        with sm.DistTensor.from_npy(tmp_path / "halves.npy", "bfloat16") as x:
            check(x, halves)
            x.to_npy(tmp_path / "new" / "out.npy")
        assert np.load(tmp_path / "new" / "out.npy").tobytes() == halves.tobytes()
        with sm.DistTensor.from_npy(paths, layout="distributed") as x:
            refused(FileExistsError, "out.npy", x.to_npy, tmp_path / "new" / "out.npy")
            x.to_npy(tmp_path / "new" / "out.npy", overwrite=True)

    session.run(job)
    assert np.array_equal(np.load(tmp_path / "new" / "out.npy"), cube)
    check_no_drafts(tmp_path)


def test_bad_npy_files(pair, tmp_path):
    arrays = {"good": DATA, "objects": np.array([{}]), "one": 1.0, "narrow": DATA[:, :2]}
    arrays |= {"doubles": DATA.astype("f8"), "complex": DATA * 1j, "raw": sample((2,), "bfloat16")}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    (tmp_path / "short.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-1])
    (tmp_path / "text.npy").write_text("1, 2, 3, 4, 5")

    def job(ctx):
        def load(*names, dtype=None):
            sm.DistTensor.from_npy([tmp_path / f"{name}.npy" for name in names], dtype)

        refused(TypeError, "dtype object", load, "objects")
        refused(TypeError, "dtype='bfloat16'", load, "raw")
        refused(TypeError, "is complex", load, "complex", dtype="float32")
        refused(TypeError, "give the dtype", load, "good", "doubles")
        refused(ValueError, "single value", load, "one")
        refused(ValueError, "only the numbers of rows", load, "good", "narrow")
        refused(ValueError, "int8 cannot hold", load, "good", dtype="int8")
        refused(ValueError, "all ranks must", load, ["good", "narrow"][ctx.rank])
        refused(ValueError, "empty", load)
        refused(ValueError, "URL", sm.DistTensor.from_npy, "memory://a.npy")
        refused(FileNotFoundError, "none.npy", load, "none")
        refused(sm.DamagedData, "short.npy has", load, "short")
        refused(sm.DamagedData, "text.npy is", load, "text")

    pair.run(job)


def test_parts_are_wholegraphs(session, tmp_path):
    for index, run in enumerate(np.split(DATA, [*range(10), 70])):
        run.tofile(tmp_path / f"a[1]_part_{index}_of_12")

    def job(ctx):
        prefix = tmp_path / "a[1]"
        check_and_close(sm.DistTensor.from_parts(prefix, "float32"), DATA.ravel())
        with sm.DistTensor.from_parts(prefix, "float32", 6) as x:
            check(x, DATA)
            refused(FileExistsError, "_of_12", x.to_parts, prefix)
            x.to_parts(prefix, overwrite=True)
            x.to_parts(prefix, overwrite=True)
        with sm.DistTensor((101, 2, 3), "float32") as x:
            x.read_parts(prefix)
            check(x, DATA.reshape(x.shape))
        return ctx.size

    size = session.run(job)[0]
    names = [f"a[1]_part_{rank}_of_{size}" for rank in range(size)]
    assert sorted(os.listdir(tmp_path)) == names
    assert b"".join((tmp_path / name).read_bytes() for name in names) == DATA.tobytes()


def test_bad_parts_change_no_row(pair, tmp_path):
    for name in "a_part_0_of_2", "b_part_0_of_1", "b_part_0_of_2", "b_part_1_of_2", "c_part_0_of_1":
        DATA[:60].tofile(tmp_path / name)
    (tmp_path / "cut").write_bytes(DATA.tobytes()[:-4])

    def job(ctx):
        one = tmp_path / "c_part_0_of_1"
        with tensor_of(DATA + 1) as x:
            refused(sm.DamagedData, "a_part_1_of_2 is missing", x.read_parts, tmp_path / "a")
            refused(ValueError, "stale", x.read_parts, tmp_path / "b")
            refused(ValueError, "are 60 rows", x.read_parts, tmp_path / "c")
            refused(ValueError, "are 120 rows", x.read_parts, [one, one])
            refused(sm.DamagedData, "not whole rows", x.read_parts, tmp_path / "cut")
            refused(FileNotFoundError, "d_part_", x.read_parts, tmp_path / "d")
            check(x, DATA + 1)
            if ctx.rank:
                x.read_local = lambda start, stop: 1 / 0
            refused(ZeroDivisionError, "zero", x.to_parts, tmp_path / "c", overwrite=True)
        refused(ValueError, "width", sm.DistTensor.from_parts, one, "float32", -1)
        check_and_close(sm.DistTensor.from_parts(tmp_path / "c", "float32", 6), DATA[:60])

    pair.run(job)
    check_no_drafts(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_parquet_and_datasets_keep_their_order(sessions, device, tmp_path, ranks):
    folder = write_table(tmp_path / "in")

    def job(ctx):
        ds = sm.read_parquet(folder)
        for columns, dtype, expected in CHOICES:
            check_and_close(sm.DistTensor.from_parquet(folder, columns, dtype), expected)
            check_and_close(sm.DistTensor.from_dataset(ds, columns, dtype=dtype), expected)
        check_and_close(sm.DistTensor.from_dataset(ds.sort("id"), "fixed"), DATA[IDS.argsort()])
        check_and_close(sm.DistTensor.from_dataset(sm.concat([ds, ds]), "id"), np.tile(IDS, 2))

    sessions(device, ranks).run(job)


def test_rows_reach_a_store_on_the_ranks_device(ctx, tmp_path, monkeypatch):
    folder, libraries = write_table(tmp_path / "in"), set()

    def noting_libraries(method):
        def noted(store, *arguments):
            libraries.update(type(given).__module__ for given in arguments if np.ndim(given))
            return method(store, *arguments)

        return noted

    for owner, name in (
        (sm.DistTensor, "write_local"),
        (sm.DistTensor, "scatter"),
        (sm.KVStore, "put"),
    ):
        monkeypatch.setattr(owner, name, noting_libraries(getattr(owner, name)))
    ds = sm.read_parquet(folder)
    for columns, dtype, expected in CHOICES:
        check_and_close(sm.DistTensor.from_parquet(folder, columns, dtype), expected)
        check_and_close(sm.DistTensor.from_dataset(ds, columns, dtype=dtype), expected)
    check_and_close(sm.DistTensor.from_dataset(ds, "fixed", "id"), DATA[IDS.argsort()])
    sm.KVStore.from_dataset(ds, "fixed", "id").close()
    assert libraries == {"cupy" if ctx.device == "cuda" else "numpy"}


def test_bad_columns(pair, tmp_path):
    folder = write_table(tmp_path / "in")
    pq.write_table(pa.table({"id": IDS, "values": IDS}), tmp_path / "shuffled.parquet")

    def job(ctx):
        ds, load = sm.read_parquet(folder), sm.DistTensor.from_dataset
        for columns, kind, words in FAULTS:
            refused(kind, words, sm.DistTensor.from_parquet, folder, columns)
            refused(kind, words, load, ds, columns, "id")
            refused(kind, words, sm.KVStore.from_dataset, ds, columns, "id")
        refused(ValueError, "ids='id'", sm.DistTensor.from_parquet, tmp_path / "shuffled.parquet")
        refused(ValueError, "no rows to tell", load, ds.head(0), "lists")
        refused(ValueError, "'null' .* has a null", load, ds, "small", "null")
        refused(ValueError, "rows is 7", load, ds, "small", rows=7)
        refused(TypeError, "column of integers", load, ds, "whole", "small")
        refused(TypeError, "from_arrow", load, TABLE, "small")
        refused(IndexError, "id 100, but there are 100 rows", load, ds, "small", "id", 100)
        refused(IndexError, "id -1", load, ds.with_columns(id=lambda t: t["id"] - 1), "small", "id")

    pair.run(job)


def test_datasets_place_rows_by_id_or_key(session):
    def job(ctx):
        keys = IDS.astype("u8") + np.uint64(2**63)
        table = TABLE.append_column("key", pa.array(keys)).append_column("even", pa.array(2 * IDS))
        expected = np.zeros((300, 6), "f4")
        expected[2 * IDS] = DATA
        with sm.from_arrow(table if ctx.rank == ctx.size - 1 else table[:0]) as ds:
            load = sm.DistTensor.from_dataset
            check_and_close(load(ds, "lists", "even", dtype="float32"), expected[:201])
            check_and_close(load(ds, "fixed", "even", 300, layout="distributed"), expected)
            check_and_close(load(ds, "id", "id"), np.arange(101))
            check_and_close(load(ds.head(0), "fixed", "id"), DATA[:0])
            for name, given in ("key", keys), ("whole", np.arange(101)):
                with sm.KVStore.from_dataset(ds, "nested", name, "float32") as kv:
                    assert kv.count() == 101 and np.array_equal(kv.get(given)[0], DATA)

    session.run(job)


def test_pyarrow_reads_what_is_written(pair, tmp_path):
    def job(ctx):
        out = tmp_path / "out"
        for array in DATA, DATA.reshape(-1, 3, 2).astype("f2"), DATA > 0, IDS[:1], DATA[:0]:
            expected = {"id": list(range(len(array))), "values": array.tolist()}
            with tensor_of(array) as x:
                x.to_parquet(out, overwrite=True)
                with x.to_dataset() as ds:
                    assert ds.collect().to_pydict() == pq.read_table(out).to_pydict() == expected
            check_and_close(sm.DistTensor.from_parquet(out), array)
        halves = DATA.astype("bfloat16")
        with tensor_of(halves) as x:
            refused(FileExistsError, "out", x.to_parquet, out)
            x.to_parquet(out, overwrite=True, scalar_columns=True)
        assert np.array_equal(np.stack(pq.read_table(out).columns, 1), halves.astype("f4"))
        check_and_close(sm.DistTensor.from_parquet(out, dtype="bfloat16"), halves)
        with tensor_of(DATA * 1j) as x:
            refused(TypeError, "complex64", x.to_parquet, tmp_path / "complex")
        once(ctx, check_no_drafts, tmp_path)

    pair.run(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("location", "rows"), [("cuda", 14_000), ("cpu", 14_000), ("disk", 20_000)]
)
def test_a_tensor_may_fill_the_budget_or_exceed_it(tight, tmp_path, location, rows):
    array, out = sample((rows, 128), "int64"), tmp_path / "out"

    def check_in_pieces(x):
        with x:
            for ids in np.array_split(np.arange(rows), 100):
                assert np.array_equal(x.gather(ids), array[ids])

    np.save(tmp_path / "in.npy", array)
    with sm.DistTensor.from_npy(tmp_path / "in.npy", location=location) as x:
        x.save(out / "saved")
        x.restore(out / "saved")
        x.to_parts(out / "parts")
        x.to_parquet(out / "parquet")
        ds = x.to_dataset()
    with ds:
        check_in_pieces(sm.DistTensor.from_dataset(ds, "values", "id", location=location))
    ds = sm.read_parquet(out / "parquet")
    check_in_pieces(sm.DistTensor.from_dataset(ds, "values", location=location))
    check_in_pieces(sm.DistTensor.load(out / "saved", location=location))
    check_in_pieces(sm.DistTensor.from_parts(out / "parts", "int64", 128, location=location))
    check_in_pieces(sm.DistTensor.from_parquet(out / "parquet", location=location))
    assert tight.stats().peak_host_bytes <= 16 << 20


def test_a_failed_load_frees_its_store(tight, tmp_path):
    np.save(tmp_path / "a.npy", np.full((10 << 20,), 0.5, "f2"))
    errors = []
    for _ in range(2):
        with pytest.raises(ValueError, match="int8 cannot hold") as caught:
            sm.DistTensor.from_npy(tmp_path / "a.npy", "int8", location="cpu")
        errors.append(caught)  # whose frames keep the tensor from being collected


def test_the_methods_load_no_format_until_called():
    code = "import sys, spanmem.store.tensor_files, spanmem.store.kv_files; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "torch", "spanmem.query"} & set(loaded)
