"""WholeGraph's graph and its samplers, over `Graph`. Start reading at ``structure.py``."""
