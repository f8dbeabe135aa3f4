import json
import os
import shutil
import signal

import fsspec
import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import spanmem as sm
from spanmem.store.kernels.dtypes import TYPE_CODES
from tests.store.file_checks import (
    check,
    check_and_close,
    check_no_drafts,
    fill,
    once,
    refused,
    sample,
    tensor_of,
)

ROWS, MOMENT, STEPS = sample((5001, 33), "bfloat16"), sample((5001, 33)), sample((5001,), "int64")
KEYS = np.random.default_rng(1).permutation(np.arange(3000, dtype="u8") * np.uint64(2**52 + 1))


def trained(**options):
    x = tensor_of(ROWS, **options)
    fill(x.add_state("m", "float32", (33,)), MOMENT)
    fill(x.add_state("step", "int64", ()), STEPS)
    x.notes["optimizer"] = {"name": "Adam"}
    return x


def check_trained(x):
    check(x, ROWS)
    check(x.states()["m"], MOMENT)
    check(x.states()["step"], STEPS)
    assert x.notes["optimizer"] == {"name": "Adam"}


def interrupt(x, state, action):
    """When a save has written the rows, and comes to this state."""
    states = x.states()
    states[state].read_local = lambda start, stop: action()
    x.states = lambda: states


def keyed(ctx):
    kv, own = sm.KVStore(33, "bfloat16"), slice(ctx.rank, len(KEYS), ctx.size)
    kv.put(KEYS[own], ROWS[own])
    kv.add_state("m", "float32", (33,))
    kv.backend.put(KEYS[own].view("i8"), {"rows": ROWS[own], "m": MOMENT[own]})
    return kv


def check_keyed(kv, **states):
    rows, found = kv.get(KEYS)
    assert kv.count() == len(KEYS) and found.all()
    assert np.array_equal(rows.view("u2"), ROWS[: len(KEYS)].view("u2"))
    assert kv.items()[0].dtype.itemsize == 8 and "uint64" in str(kv.items()[0].dtype)
    places = {key: place for place, key in enumerate(KEYS.view("i8").tolist())}
    expected_states = {"m": MOMENT} | states
    for keys, *columns in kv.backend.iter_local(list(expected_states)):
        for column, expected in zip(columns, expected_states.values(), strict=True):
            wanted = expected[[places[key] for key in keys.tolist()]]
            assert np.array_equal(column.view("u1"), wanted.view("u1"))


@pytest.mark.parametrize(("savers", "loaders"), [(1, 2), (2, 1), (2, 3), (3, 2)])
def test_another_number_of_ranks_loads_it(sessions, device, tmp_path, savers, loaders):
    def save(ctx):
        with trained() as x, keyed(ctx) as kv:
            x.save(tmp_path / "x")
            kv.save(tmp_path / "kv")

    def load(ctx):
        uneven = {"partition": [0] * (ctx.size - 1) + [len(ROWS)]}
        for options in {"layout": "distributed", "location": "cpu"}, {"location": "disk"}, uneven:
            with sm.DistTensor.load(tmp_path / "x", **options) as x:
                check_trained(x)
        with sm.KVStore.load(tmp_path / "kv") as kv:
            check_keyed(kv)

    sessions(device, savers).run(save)
    sessions(device, loaders).run(load)
    check_no_drafts(tmp_path)


def test_every_dtype_and_shape_returns_bit_for_bit(pair, tmp_path):
    def job(ctx):
        shapes = [(0, 3), (1,), (4, 0), (5, 2, 3)]
        for array in [sample((7, 3), dtype) for dtype in TYPE_CODES] + list(map(sample, shapes)):
            with tensor_of(array) as x:
                x.save(tmp_path / "x", overwrite=True)
            check_and_close(sm.DistTensor.load(tmp_path / "x"), array)
        with sm.KVStore(2, "int8") as kv:
            kv.save(tmp_path / "kv")
        with sm.KVStore.load(tmp_path / "kv") as kv:
            assert (kv.count(), kv.width) == (0, 2)

    pair.run(job)


def test_the_files_are_as_documented(ctx, tmp_path):
    with trained() as x:
        x.save(tmp_path / "x")
    text = (tmp_path / "x" / "_spanmem.json").read_bytes()
    fields = json.loads(text)
    assert text[-20:] == f'{xxh3_64_hexdigest(text[:-20])}"\n}}\n'.encode()
    assert [*fields.values()][:4] == ["spanmem-checkpoint", 1, "tensor", 5001]
    assert fields["columns"][0] == {"name": "rows", "dtype": "bfloat16", "row_shape": [33]}
    for column, array in enumerate([ROWS, MOMENT, STEPS]):
        data, name = array.tobytes(), f"part-00000-{column:05}.bin"
        blocks = (data[at : at + 65536] for at in range(0, len(data), 65536))
        table = b"".join(xxh3_64_intdigest(block).to_bytes(8, "little") for block in blocks)
        assert (tmp_path / "x" / name).read_bytes() == data + table
        checksum = xxh3_64_hexdigest(table)
        assert [*fields["files"][column].values()] == [name, column, 5001, checksum]


def test_restoring_replaces_rows_states_and_notes(pair, tmp_path):
    def job(ctx):
        with trained() as x, keyed(ctx) as kv:
            x.save(tmp_path / "x")
            kv.save(tmp_path / "kv")
        with tensor_of(sample(ROWS.shape, "bfloat16", 1)) as x:
            other = fill(x.add_state("v", "float32", (33,)), MOMENT)
            (notes := x.notes)["stale"] = 1
            x.restore(tmp_path / "x")
            check_trained(x)
            check(other, np.zeros_like(MOMENT))
            assert x.notes is notes and "stale" not in notes
        with sm.KVStore(33, "bfloat16") as kv:
            kv.add_state("v", "float32", (33,))
            kv.backend.put(np.array([0, 7]), {"rows": ROWS[:2], "v": MOMENT[:2]})
            kv.restore(tmp_path / "kv")
            check_keyed(kv, v=np.zeros_like(MOMENT))

    pair.run(job)


def test_a_sub_tensor_saves_and_restores_only_its_rows(pair, tmp_path):
    def job(ctx):
        with trained() as x:
            x.save(tmp_path / "whole")
            x[5:3000, 2:7].save(tmp_path / "part")
        with sm.DistTensor.load(tmp_path / "part") as x:
            check(x, ROWS[5:3000, 2:7])
            assert not x.states()
        with sm.DistTensor((5004, 35), "bfloat16") as x:
            x[3:, :33].restore(tmp_path / "whole")
            check(x, np.pad(ROWS, [(3, 0), (0, 2)]))
            assert not x.states() and not x.notes

    pair.run(job)


def test_damage_is_named_on_all_ranks_and_changes_no_row(pair, tmp_path):
    bad, last, first = tmp_path / "bad", "part-00001-00002.bin", "part-00000-00002.bin"

    def flipped(at):
        def change(data):
            data = bytearray(data)
            data[at] ^= 1
            return data

        return change

    def damage(good, name, change):
        shutil.rmtree(bad, ignore_errors=True)
        shutil.copytree(good, bad)
        if change:
            (bad / name).write_bytes(change((bad / name).read_bytes()))
        else:
            (bad / name).unlink()

    def job(ctx):
        newer = lambda data: data.replace(b'_version": 1', b'_version": 2')  # noqa: E731
        faults = [
            (last, flipped(100), sm.DamagedData),
            (last, flipped(-1), sm.DamagedData),
            (last, lambda data: data[:-1], sm.DamagedData),
            (last, lambda data: (bad / first).read_bytes(), sm.DamagedData),
            (last, None, sm.DamagedData),
            ("_spanmem.json", lambda data: data.replace(b'"m"', b'"v"'), sm.DamagedData),
            ("_spanmem.json", newer, ValueError),
            ("_spanmem.json", None, FileNotFoundError),
        ]
        with trained() as x, keyed(ctx) as kv:
            x.save(tmp_path / "x")
            kv.save(tmp_path / "kv")
        with sm.DistTensor(ROWS.shape, ROWS.dtype) as x, sm.KVStore(33, "bfloat16") as kv:
            kv.put(np.array([7]), ROWS[:1])
            for store, good in (x, tmp_path / "x"), (kv, tmp_path / "kv"):
                for name, change, kind in faults:
                    once(ctx, damage, good, name, change)
                    words = "version 2; upgrade" if change is newer else name
                    refused(kind, words, store.restore, bad)
                    refused(kind, words, type(store).load, bad)
            check(x, np.zeros_like(ROWS))
            assert kv.count() == 1 and not x.states() and not kv.states()

    pair.run(job)


def test_bad_calls_leave_the_context_usable(pair, tmp_path):
    def job(ctx):
        path = tmp_path / "x"
        with trained() as x, sm.KVStore(3, "int8") as kv:
            x.save(path)
            kv.save(tmp_path / "kv")
            refused(FileExistsError, "overwrite=True", x.save, path)
            refused(ValueError, "all ranks must", x.save, tmp_path / str(ctx.rank))
            refused(FileNotFoundError, "does not exist", x.restore, tmp_path / "none")
            refused(ValueError, "KVStore.load", x.restore, tmp_path / "kv")
            refused(ValueError, "DistTensor.load", kv.restore, path)
            if ctx.rank:
                x.read_local = lambda start, stop: 1 / 0
            refused(ZeroDivisionError, "zero", x.save, path, overwrite=True)
        refused(ValueError, "closed", x.save, tmp_path / "late")
        refused(ValueError, "closed", kv.restore, tmp_path / "kv")
        for shape, dtype in (ROWS.shape, "float16"), ((5000, 33), "bfloat16"):
            with sm.DistTensor(shape, dtype) as x:
                refused(ValueError, r"\(5001, 33\) and dtype bfloat16", x.restore, path)
        with sm.DistTensor(ROWS.shape, ROWS.dtype) as x, sm.KVStore(4, "int8") as kv:
            x.add_state("m", "float32", (2,))
            refused(ValueError, "'m' as float32", x.restore, path)
            refused(ValueError, r"row shape of \(3,\)", kv.restore, tmp_path / "kv")
            check(x, np.zeros_like(ROWS))
        with sm.DistTensor.load(path) as x:
            check_trained(x)

    pair.run(job)
    assert sorted(os.listdir(tmp_path)) == ["kv", "x"]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_killed_while_saving_leaves_the_last_checkpoint(ctx, device, tmp_path, culprit):
    def job(ctx):
        x = sm.DistTensor((100, 4), "float32")
        x.add_state("m", "float32", (4,))
        if ctx.rank == culprit:
            interrupt(x, "m", lambda: os.kill(os.getpid(), signal.SIGKILL))
        x.save(tmp_path / "x", overwrite=True)

    with trained() as x:
        x.save(tmp_path / "x")
    with pytest.raises(sm.RankFailed, match="killed"):
        sm.run(job, ranks=2, device=device, device_memory="64MiB", host_memory="64MiB")
    with sm.DistTensor.load(tmp_path / "x") as x:
        check_trained(x)
        x.save(tmp_path / "x", overwrite=True)
    assert os.listdir(tmp_path) == ["x"]


def test_an_object_store_keeps_one_whole_version(ctx, tmp_path):
    system, folder = fsspec.filesystem("memory"), f"bucket/{tmp_path.name}"
    with tensor_of(STEPS) as x:
        x.save(f"memory://{folder}")
        refused(FileExistsError, "exists already", x.save, folder, filesystem=system)
    with trained() as x:
        interrupt(x, "step", lambda: 1 / 0)
        refused(ZeroDivisionError, "zero", x.save, folder, overwrite=True, filesystem=system)
    assert len(system.ls(folder)) == 2
    check_and_close(sm.DistTensor.load(folder, filesystem=system), STEPS)
    with trained() as x:
        x.save(folder, overwrite=True, filesystem=system)
    assert len(system.ls(folder)) == 4
    with sm.DistTensor.load(f"memory://{folder}") as x:
        check_trained(x)
    system.rm(folder, recursive=True)
