"""Whole programs that the commands run, and that users may copy."""
