"""Tables that were made under one budget, such as before a job began, and used under another."""

import numpy as np
import pytest

import spanmem as sm

VALUES = np.arange(1000)

USES = {
    "an operand": lambda early, late: late["n"] + early["n"] - late["n"],
    "the first operand": lambda early, late: early["n"] + late["n"] - late["n"],
    "a choice": lambda early, late: sm.where(late["n"] < 500, late["n"], early["n"]),
    "a condition": lambda early, late: sm.where(early["n"] < 500, late["n"], late["n"]),
    "a gathered table": lambda early, late: sm.all_gather(early)[0]["n"] + 0,
    "a gathered column": lambda early, late: sm.all_gather(early["n"])[0] + 0,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_both_can_still_spill(device, use):
    settings = {"device": device, "device_memory": "16MiB", "host_memory": "16MiB"}
    with sm.init(**settings):
        early = sm.Table.from_arrow({"n": VALUES})
    with sm.init(**settings):
        late = sm.Table.from_arrow({"n": VALUES})
        found = use(early, late)
        for runtime in (early.runtime, late.runtime):
            while runtime.memory.evict_one(runtime.memory.compute_tier):
                pass
        assert found.to_arrow().to_pylist() == VALUES.tolist()
