"""Small adapters to torch itself: its devices, its tracers and compiler, and its private names."""
