"""The soak's schedule. All that a round does follows from the seed and its number."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.soak import leaks
from benchmarks.soak.leaks import MiB, Readings
from benchmarks.soak.operations import KINDS, Operation
from benchmarks.soak.trial import PROMISED_SECONDS, Trial
from spanmem.launch import driver

_OPERATIONS = 3
_LANES = ["mapped,direct,ring", "mapped,ring", "ring", "none"]


@dataclasses.dataclass
class Soak:
    """In each round one long-lived session does a few operations, and a new one is killed.

    ``doing`` says what was under way when something raised.
    """

    folder: Path
    seed: int
    device: str
    ranks: int
    patience: float
    alone: bool = False
    kinds: list[type[Operation]] = dataclasses.field(default_factory=lambda: KINDS)

    def __post_init__(self) -> None:
        # Or a session would kill its survivors before they could be seen to be late.
        driver.GRACE_SECONDS = PROMISED_SECONDS + 2
        self.doing = "starting"
        self._trials: list[Trial] = []
        self._done, self._kills = Counter[str](), Counter[str]()
        self._slowest = 0.0
        self._own = Readings("the caller")

    def start(self) -> None:
        self._steady = self._open("steady", ranks=self.ranks, budget=16 * MiB)
        self.device = self._steady.device
        spare = 4 * MiB if self.device == "cuda" else 0  # two slabs, for what kernels keep
        self._theirs = [Readings(f"rank {rank}", spare) for rank in range(self.ranks)]
        if self.device == "cuda" and not all(self._steady.run(leaks.find_in_nvml, self.alone)):
            print("NVML cannot tell the ranks from other processes, so it is not read; see --alone")
        self._read_the_ranks()

    def play(self, number: int) -> None:
        rng = np.random.default_rng([self.seed, number])
        for turn in range(number * _OPERATIONS, (number + 1) * _OPERATIONS):
            self._perform(self._steady, self._draw(rng, turn, self._steady, 16 * MiB))
            self._read_the_ranks()
        ranks, budget = int(rng.integers(2, self.ranks + 1)), int(rng.choice([8, 12, 24])) * MiB
        settings = {"lanes": str(rng.choice(_LANES)), "transport": str(rng.choice(["auto", "tcp"]))}
        doomed = self._open(f"round-{number}", ranks, budget, **settings)
        operation = self._draw(rng, number, doomed, budget)
        # Its first run is checked, and shows how long a time the kill must be spread over.
        delay, victim = self._perform(doomed, operation) * rng.uniform(0, 1.5), rng.integers(ranks)
        self.doing += f"; rank {victim} killed after {delay:.3f} s"
        self._slowest = max(self._slowest, doomed.kill(operation, int(victim), delay))
        self._kills[type(operation).__name__] += 1
        doomed.close()
        self._trials.remove(doomed)
        del doomed
        self._own.add(leaks.of_process())

    def finish(self) -> None:
        self.doing = "ending"
        stats = self._steady.run(lambda ctx: ctx.stats())
        host, disk = (
            sum(getattr(s, f"spilled_to_{t}_bytes") for s in stats) for t in ("host", "disk")
        )
        print(f"checked: {_listed(self._done)}\nkilled in: {_listed(self._kills)}")
        print(f"the slowest survivor raised after {self._slowest:.2f} s")
        print(
            f"the long-lived ranks spilled {host >> 20} MiB to the host, {disk >> 20} to the disk"
        )
        print("at the start, halfway and at the end:", self._own, *self._theirs, sep="\n  ")
        for readings in (self._own, *self._theirs):
            readings.judge()
        self._steady.close()

    def abandon(self) -> None:
        for trial in self._trials:
            trial.abandon()

    def _open(self, name: str, ranks: int, budget: int, **settings: Any) -> Trial:
        label = ", ".join(
            [f"{ranks} ranks of {budget >> 20} MiB", *map("=".join, settings.items())]
        )
        self.doing = f"starting {label}"
        settings |= {"ranks": ranks, "device_memory": budget, "host_memory": budget}
        trial = Trial(self.folder / name, label, self.patience, device=self.device, **settings)
        self._trials.append(trial)
        return trial

    def _draw(self, rng: np.random.Generator, turn: int, trial: Trial, budget: int) -> Operation:
        """Most are more than the budgets hold, on all tiers of memory together."""
        tiers = 2 if self.device == "cuda" else 1
        nbytes = int(budget * tiers * rng.uniform(0.2, 1.8))
        kind = self.kinds[turn % len(self.kinds)]
        return kind(int(rng.integers(1 << 32)), trial.size, nbytes, trial.folder)

    def _perform(self, trial: Trial, operation: Operation) -> float:
        self.doing = f"{operation}, on {trial.label}"
        seconds = trial.perform(operation)
        self._done[type(operation).__name__] += 1
        return seconds

    def _read_the_ranks(self) -> None:
        for readings, reading in zip(self._theirs, self._steady.run(leaks.of_rank), strict=True):
            readings.add(reading)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
