"""Ways to start ranks, or to become one."""
