"""Where the time and the memory went: recording it, the trace file, and the report."""
