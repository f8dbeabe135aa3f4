import argparse
import itertools
import secrets
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.soak import Fault, leaks, planted
from benchmarks.soak.rounds import Soak


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak",
        description="Mixed shuffles, joins and gathers on small budgets, with ranks killed at "
        "random. Exits with 1 at the first wrong row, wrong or late error, hang or leak.",
    )
    add = parser.add_argument
    add("--minutes", type=float, default=20, help="no round begins after these (default: 20)")
    add("--seed", type=int, default=secrets.randbelow(10**9), help="by default a new one")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--ranks", type=int, default=4, help="the most in a session (default: 4)")
    add("--rounds", type=int, nargs=2, metavar=("FIRST", "LAST"), help="in place of --minutes")
    add("--patience", type=float, default=120, help="seconds that make a hang (default: 120)")
    add(
        "--alone", action="store_true", help="nothing else uses the GPU, so its total can be judged"
    )
    add("--plant", choices=planted.FAULTS, help="add this fault, to see that it is found")
    options = parser.parse_args(words)
    if options.ranks < 2:
        parser.error(f"--ranks must be at least 2, so that one survives, not {options.ranks}")
    return options


def main(words: list[str] | None = None) -> int:
    options, began = parse(words), time.monotonic()
    first, last = options.rounds or (0, None)
    number = first
    leaks.keep_no_freed_memory()
    print(f"seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory(prefix="spanmem-soak-") as folder:
        given = options.seed, options.device, options.ranks, options.patience, options.alone
        soak = Soak(Path(folder), *given)
        if options.plant:
            soak.kinds = [planted.FAULTS[options.plant]]
        try:
            soak.start()
            for number in itertools.count(first):
                soak.play(number)
                seconds = time.monotonic() - began
                print(f"{seconds:5.0f} s, round {number}: {soak.doing}", flush=True)
                if number == last or (last is None and seconds >= 60 * options.minutes):
                    break
            soak.finish()
        except Exception as error:
            print(f"FAULT in round {number}: {soak.doing}")
            print(error if isinstance(error, Fault) else traceback.format_exc())
            same = f"--seed {options.seed} --device {soak.device} --ranks {options.ranks}"
            same += " --alone" * options.alone + f" --plant {options.plant}" * bool(options.plant)
            print("This replays the same work, though not the same timing:")
            for start in dict.fromkeys([first] if soak.doing == "ending" else [number, first]):
                print(f"  python -m benchmarks.soak {same} --rounds {start} {number}")
            return 1
        finally:
            soak.abandon()
    print(f"no fault in {number - first + 1} rounds and {time.monotonic() - began:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
