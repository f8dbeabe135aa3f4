"""What a graph consists of, and which values it accepts. Start with `adjacency`."""
