import importlib.util
import os
import pickle
import subprocess
import sys

import pytest

import spanmem as sm


def test_importing_loads_no_other_library():
    code = "import sys; old = set(sys.modules); import spanmem; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [m for m in loaded if m.partition(".")[0] not in sys.stdlib_module_names] == ["spanmem"]


def test_every_public_name_loads_and_is_documented():
    assert sorted(sm._MODULE_OF) == sorted(sm.__all__)
    assert all(getattr(sm, name).__doc__ for name in sm.__all__)
    assert all(getattr(sm.streaming, name).__doc__ for name in sm.streaming.__all__)
    if importlib.util.find_spec("torch"):
        assert all(getattr(sm.torch, name).__doc__ for name in sm.torch.__all__)
    assert not hasattr(sm, "missing")


def test_stores_need_no_torch():
    code = """
import sys
import spanmem as sm
x, kv = sm.DistTensor((4, 2), "bfloat16"), sm.KVStore(2, "bfloat16")
x.scatter([1], [[1.5, 2]])
kv.put([9], x.gather([1]))
print(kv.get([9])[0].tolist(), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[[1.5, 2.0]] False\n"


@pytest.mark.slow
def test_outside_a_job_there_is_a_default_context():
    code = """
import spanmem as sm
for _ in range(2):
    with sm.Shuffler(1) as s:
        s.insert(sm.Table.from_arrow({"k": [1, 2]}), "k")
        s.finish()
        kept = next(s.extract(0))
try:
    sm.recv(0)
except ValueError:
    pass
print(sm.all_gather(kept.to_arrow().to_pydict()))
"""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[{'k': [1, 2]}]\n"
    assert done.stderr == "spanmem: no GPU is visible, so this runs on the CPU\n"


@pytest.mark.parametrize(
    "error", [sm.OutOfMemory("a"), sm.DiskFull("a"), sm.DamagedData("a"), sm.RankFailed(1, "a")]
)
def test_errors_reach_a_dask_client_as_themselves(error):
    from distributed.core import error_message

    found = pickle.loads(error_message(error)["exception"].data)
    assert (type(found), str(found)) == (type(error), str(error))
