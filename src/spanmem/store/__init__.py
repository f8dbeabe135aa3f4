"""Rows that all ranks read and write as one: by number, or by key."""
