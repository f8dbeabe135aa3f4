"""Helpers that read traces back, and make up new ones."""

import json
import time
from collections import defaultdict
from pathlib import Path

from spanmem.profiling import trace
from spanmem.profiling.records import MemorySample, RankSummary, SentBytes, SpanTotal, Trace
from spanmem.profiling.report.analysis import TraceAnalysis
from spanmem.profiling.report.bottleneck import diagnose

MiB = 1 << 20


def events(path):
    return json.loads(Path(path).read_bytes().decode("utf-8"))["traceEvents"]


def spans(path):
    """Return each rank's span events.

    This also checks what Perfetto needs: that each thread is named, and that its spans nest.
    """
    found, stacks, ranks, threads = defaultdict(list), defaultdict(list), {}, {}
    for event in events(path):
        if event["name"] == "process_name":
            ranks[event["pid"]] = int(event["args"]["name"].split()[1])
        elif event["name"] == "thread_name":
            assert event["tid"] not in threads
            threads[event["tid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            end, stack = event["ts"] + event["dur"], stacks[event["tid"]]
            while stack and stack[-1] <= event["ts"]:
                stack.pop()
            assert 0 <= event["ts"] <= end <= min(stack, default=end)
            stack.append(end)
            found[ranks[event["pid"]]].append(event | {"thread": threads[event["tid"]]})
    return dict(found)


def names(path):
    return {rank: {span["name"] for span in each} for rank, each in spans(path).items()}


def analysis(path):
    return TraceAnalysis(trace.read(str(path)))


def diagnosis(path):
    return diagnose(analysis(path))


def compute(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def made_up(shares, *, failures=(), size=None, **fields):
    """Return a trace in which ``shares`` has each rank's seconds by the name of a span."""
    summaries, memory_samples = [], {}
    for rank, own in enumerate(shares):
        until = int(sum(own.values()) * 1e6)
        peers = [peer for peer in range(len(shares)) if peer != rank]
        sent = [SentBytes(peer, "tcp", (1 + rank * peer % 7) * MiB) for peer in peers]
        totals = [SpanTotal(name, "", 10, seconds, seconds) for name, seconds in own.items()]
        summary = RankSummary(
            rank=rank,
            host=f"host{rank // 8}",
            gpu="",
            spill_dir="/spill",
            device_budget=0,
            host_budget=64 * MiB,
            clock_error=0,
            until=until,
            running=False,
            shortest=0,
            counts={},
            sent=sent,
            threads=[],
            totals=totals,
        )
        summaries.append(summary._replace(**fields))
        memory_samples[rank] = [
            MemorySample(
                until * n // 20, *[(n + rank % 5) * MiB, 30 * MiB] * 2, n * (rank + 1) * MiB
            )
            for n in range(20)
        ]
    return Trace(size or len(shares), list(failures), summaries, memory_samples)


def save(made, path):
    path.write_text("".join(trace.encode(made, defaultdict(list))))
    return path
