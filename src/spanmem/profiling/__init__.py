"""Records where a job's time and memory went, as a trace file and a report on it.

Start with `profiler`, which watches one rank. Its data then travels as follows.

- `timeline` collects the rank's spans, on a `clock` that all ranks share.
- `records` defines the updates that the rank sends on. They go to its session, or through `relay`
  to one of the ranks.
- `trace_writer` gathers all ranks' updates, and `trace` encodes and reads the file.
- `report` turns a trace into an HTML page.
"""
