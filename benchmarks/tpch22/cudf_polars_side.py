"""Starts the process that runs cudf-polars, which it finds where libcudf_child.py finds libcudf."""

import json
import subprocess
import sys
from collections.abc import Mapping

from benchmarks import inputs
from benchmarks.libcudf_child import peer_environment
from benchmarks.tpch22.workload import Times, Workload, report


def run_queries(
    workload: Workload, executor: str, expected_rows: Mapping[int, int]
) -> tuple[str, Times] | None:
    """Return the peer's name and times, or None unless it ran every query of ``expected_rows``.

    Its queries round some results, so only the numbers of rows are compared.
    """
    environment = peer_environment("cudf_polars")
    if environment is None:
        return None
    environment["POLARS_GPU_ENABLE_CUDA_MANAGED_MEMORY"] = "0"  # Use its pool of device memory.
    with inputs.scratch_folder() as scratch:
        output = scratch / "times.jsonl"
        output.touch()
        job = {
            "folder": str(workload.folder),
            "suffix": workload.suffix,
            "executor": executor,
            "numbers": list(expected_rows),
            "repeats": workload.repeats,
            "output": str(output),
        }
        command = [sys.executable, "-m", "benchmarks.tpch22.cudf_polars_peer", json.dumps(job)]
        subprocess.run(command, env=environment, check=False)
        lines = [json.loads(line) for line in output.read_text().splitlines()]
    times = {line["number"]: line["seconds"] for line in lines}
    report(f"cudf-polars, {executor}, {len(times)} queries: {sum(times.values()):.3f} s")
    for line in lines:
        if line["rows"] != expected_rows[line["number"]]:
            report(f"cudf-polars q{line['number']} gave {line['rows']} rows, and we did not")
    return (lines[0]["name"], times) if len(times) == len(expected_rows) else None
