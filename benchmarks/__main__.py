import argparse
import json
import os
import platform
import re
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks import (
    command,
    cpu_shuffle,
    dask_shuffle,
    dask_workers,
    gpu_shuffle,
    graphs,
    lanes,
    operators,
    partition,
    scans,
    stores,
    tpch,
)
from benchmarks.measure import Absent
from benchmarks.tpch22 import cases as tpch22
from spanmem.device.discovery import visible_devices

GPU_CASES = partition.CASES | gpu_shuffle.CASES | dask_workers.CASES | lanes.GPU_CASES
GPU_CASES |= operators.CASES | tpch.GPU_CASES | stores.CASES | graphs.CASES | command.GPU_CASES
GPU_CASES |= scans.CASES | tpch22.GPU_CASES
CASES = GPU_CASES | cpu_shuffle.CASES | dask_shuffle.CASES | lanes.CPU_CASES | tpch.CPU_CASES
CASES |= command.CPU_CASES | tpch22.CPU_CASES


def hardware(case: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{visible_devices()[0].name}, {cpu}" if case in GPU_CASES and visible_devices() else cpu


def run(case: str) -> dict[str, object]:
    line = {"case": case, "hardware": hardware(case)}
    line |= dict.fromkeys(["ours_s", "baseline", "baseline_s", "speedup"])
    try:
        if case in GPU_CASES and not visible_devices():
            raise Absent("a GPU")
        result = CASES[case]()
    except Absent as absent:
        return line | {"baseline": f"not run: needs {absent}"}
    line |= {"ours_s": result.ours_s, "baseline": result.baseline, "baseline_s": result.baseline_s}
    return line | {"speedup": result.baseline_s and result.baseline_s / result.ours_s}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", epilog="Cases: " + ", ".join(CASES))
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--json", metavar="FILE", default=os.devnull, help="write a line a case")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case {min(unknown)!r}; there are {', '.join(CASES)}")
    table = Table("case", "ours (s)", "baseline", "baseline (s)", "speedup")
    with open(arguments.json, "w") as file:
        for case in arguments.cases or CASES:
            line = run(case)
            print(json.dumps(line), file=file, flush=True)
            ours, theirs, speedup = (
                "" if line[key] is None else f"{line[key]:.3g}"
                for key in ("ours_s", "baseline_s", "speedup")
            )
            table.add_row(case, ours, str(line["baseline"]), theirs, speedup)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
