"""NVML is faked only for layouts that no test machine has."""

import os

import pytest

import spanmem as sm
from spanmem.config import Settings
from spanmem.device import discovery, host
from spanmem.launch.topology.placement import place_ranks

GiB = 1 << 30


@pytest.mark.parametrize(
    ("visible", "wanted"),
    [
        ("1,0", "GPU-bb GPU-aa"),
        ("GPU-b, 0,", "GPU-bb GPU-aa"),
        ("MIG-3,MIG-0", "MIG-3 MIG-0"),
        ("2", "MIG-0 MIG-2 MIG-3"),
        ("", ""),
        ("-1", ""),
    ],
)
def test_indices_uuids_and_slices(three_gpus, monkeypatch, visible, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.uuid for card in discovery.visible_devices()] == wanted.split()


@pytest.mark.parametrize("visible", ["7", "GPU-", "MIG-9"])
def test_a_name_that_is_not_one_gpu(three_gpus, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(sm.DeviceUnusable, match=f"names '{visible}'.*0 \\(GPU-aa\\)"):
        discovery.visible_devices()


def test_ranks_take_cards_in_turn_and_share_their_budgets(three_gpus):
    assert len(place_ranks(Settings(), None)) == 5
    ranks = place_ranks(Settings(), 6)
    assert [rank.budgets.device // GiB for rank in ranks] == [32, 32, 8, 8, 8, 32]
    assert [card.uuid for card in ranks[1].devices] == [
        "GPU-bb",
        "MIG-0",
        "MIG-2",
        "MIG-3",
        "GPU-aa",
    ]
    assert ranks[0].devices[0].cpus == {1, 2, 64}
    assert sum(rank.budgets.host for rank in ranks) <= host.memory_bytes() // 2


def test_a_gpu_that_cannot_be_used_is_an_error_with_the_cure(three_gpus, monkeypatch):
    monkeypatch.setattr(discovery, "missing_gpu_packages", lambda: ["cupy"])
    with pytest.raises(sm.DeviceUnusable, match="no cupy; run pip install 'cupy-cuda12x"):
        discovery.choose_devices("auto")
    assert discovery.choose_devices("cpu") == []


def test_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert discovery.choose_devices("auto") == []
    with pytest.raises(sm.DeviceUnusable, match="no GPU is visible"):
        sm.Session(device="cuda")


def test_affinity_stays_inside_the_allowance():
    allowed = os.sched_getaffinity(0)
    assert host.cpus_near(frozenset({min(allowed), 9999})) == {min(allowed)}
    assert host.cpus_near(frozenset({9999})) == allowed


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "123456789",
            "sys/fs/cgroup/job/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n1:cpu,cpuacct:/job",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "123456789",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host.memory_bytes(tmp_path), host.core_count(tmp_path)) == (123456789, 1)


@pytest.mark.gpu
def test_the_real_card_is_the_one_that_cuda_uses():
    def job(ctx):
        import cupy

        return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), ctx.memory.device_budget

    card = discovery.visible_devices()[0]
    for name, budget in sm.run(job, ranks=2 * len(discovery.visible_devices())):
        assert name == card.name
        assert 0 < budget <= 0.4 * card.total_bytes
